"""How the twin and the fusion head are trained."""
