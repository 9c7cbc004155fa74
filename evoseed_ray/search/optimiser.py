"""pycma's optimiser with two of its Python loops vectorised. The results have the same bits.

Those loops hold the interpreter lock for longer than a GPU takes to draft a population.
"""

import copy
from functools import cached_property
from typing import Any

import cma
import numpy as np
from numpy.typing import NDArray


class VectorisedStrategy(cma.CMAEvolutionStrategy):
    """Needs finite `bounds` for every coordinate, and supports no option that transforms the coordinates."""

    @cached_property
    def _population_transform(self) -> Any:
        """pycma's mapping into the bounds, for a whole population as one vector."""
        self.boundary_handler.repair(self.mean)  # initialises the limits
        transform = copy.copy(self.boundary_handler.bounds_tf)
        for name in ("_lb", "_ub", "_al", "_au"):
            setattr(transform, name, np.tile(getattr(transform, name), self.popsize))
        return transform

    def ask(self) -> list[NDArray[Any]]:
        if self.countiter == 0:
            self.timer = cma.utilities.utils.ElapsedWCTime()
        genotypes = self.ask_geno()
        phenotypes = list(self._population_transform(np.ravel(genotypes)).reshape(len(genotypes), -1))
        for phenotype, genotype in zip(phenotypes, genotypes, strict=True):
            self.sent_solutions.insert(phenotype, geno=genotype, iteration=self.countiter)
        return phenotypes

    def _stds_into_limits(self, warn: bool = False) -> None:
        stds, limits = self.stds, np.broadcast_to(self.opts["maxstd"], self.N)
        is_over = stds > limits * (np.exp(1e-4) if self.countiter <= 2 else 1)
        if is_over.any():
            self.sigma_vec._init_(self.N)
            self.sigma_vec.set_i(is_over, self.sigma_vec.scaling[is_over] * limits[is_over] / stds[is_over])
            self.pc2[is_over] *= limits[is_over] / stds[is_over]
