"""Analyses that explain a leaderboard."""
