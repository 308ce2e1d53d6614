"""The fit behind `mtpsim project`."""
