"""The config of TRL's command line."""
