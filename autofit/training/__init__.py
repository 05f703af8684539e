"""The one builder: trials and the user's own run both get their model, arguments and callbacks here."""
