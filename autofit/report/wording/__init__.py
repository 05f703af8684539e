"""Sentences and labels, as plain strings that every view shares."""
