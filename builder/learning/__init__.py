"""How the twin and the fusion head are trained."""

from builder.learning import fed
from builder.learning.evidence import observe
from builder.learning.optimiser import Optimiser
from builder.learning.recipe import Recipe
from builder.learning.stages import Stages, write_whole

__all__ = ["Optimiser", "Recipe", "Stages", "fed", "observe", "write_whole"]
