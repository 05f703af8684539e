"""What is asked: settings, the model catalogue, and facts about the model and the device."""
