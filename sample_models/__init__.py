"""Small models made by the project, one for each kind of repair."""
