"""A module for each kind of trainer. Trials and the user's own run both get their trainer here."""
