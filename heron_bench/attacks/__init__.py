"""Triggers and poisoning."""
