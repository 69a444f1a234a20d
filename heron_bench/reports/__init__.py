"""Tables, renderers, plots and output folders, for leaderboards and studies alike."""
