"""Number formats, where in a graph they apply, and the rules of recipes and targets."""
