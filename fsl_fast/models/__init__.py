"""From names and files to a model: a method on a backbone."""
