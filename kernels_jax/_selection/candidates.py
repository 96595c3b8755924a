"""Score tests on the residuals, which propose the atoms that a chain may use.

There are too many products of shapes to visit. Those left out have a small posterior probability,
and those proposed keep the prior probability that they have among all.
"""

import numpy as np
from jaxtyping import Float, Int

from .dictionary import (
    BLOCK_VALUES,
    MAX_ORDER,
    PADDING,
    Atoms,
    create_atoms,
    multiply_shapes,
    remove_duplicates,
)
from .regression import Regression
from .shapes import ShapeLibrary

type Residuals = Float[np.ndarray, "t n"]

_MAIN_COUNT, _PAIR_COUNT, _TRIPLE_COUNT, _NEIGHBOUR_COUNT = 200, 150, 30, 600
"""The atoms that each test proposes."""

_PAIR_SHAPES_PER_COLUMN, _PAIR_SHAPE_RANGE = 3, (700, 4000)
"""All pairs are tested among this many shapes for each column, within this range in total."""

_MAX_TRIPLE_OPERATIONS = 1e10
"""All triples of linear shapes are tested if n·d³ is at most this."""

_NEIGHBOUR_RANGE = (4, 30)
"""The proposals for each product of shapes that is given another factor."""

_MIN_BLOCK_SHAPES, _RELATIVE_JITTER = 256, 1e-4

_MAX_PARENTS = 30
"""The atoms with the largest coefficients whose neighbours are tested."""


def _find_largest(scores: Float[np.ndarray, "... m"], count: int) -> Int[np.ndarray, "... _"]:
    count = min(count, scores.shape[-1])
    return np.argpartition(scores, -count)[..., -count:]


def _compute_log_bayes_factors(
    multipliers: Float[np.ndarray, "t k n"], values: Float[np.ndarray, "m n"]
) -> Float[np.ndarray, "k m"]:
    """Half of the squared z-scores of the inner products, summed over the outputs."""
    squares = 2 * np.vecdot(multipliers, multipliers).mean(0)
    norms = np.sqrt(squares + np.finfo(np.float32).tiny)
    first, *others = (np.square((rows / norms[:, None]) @ values.T) for rows in multipliers)
    return sum(others, first)


def _compute_log_weights(weights: Float[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
    return np.log(weights, out=np.full(len(weights), -np.inf), where=weights > 0).astype(np.float32)


def propose_main_effects(library: ShapeLibrary, residuals: Residuals) -> Atoms:
    scores = _compute_log_bayes_factors(residuals[:, None], library.values)[0]
    scores += _compute_log_weights(library.main_weights * ~library.is_linear)
    return create_atoms(_find_largest(scores, _MAIN_COUNT))


def propose_pairs(library: ShapeLibrary, residuals: Residuals) -> Atoms:
    """The best partner of each of the most probable shapes."""
    count = np.clip(_PAIR_SHAPES_PER_COLUMN * library.is_linear.sum(), *_PAIR_SHAPE_RANGE)
    shapes = np.argsort(-library.priorities, kind="stable")[:count]
    values, columns = library.values[shapes], library.columns[shapes]
    log_weights = _compute_log_weights(library.factor_weights[shapes])
    scores = _compute_log_bayes_factors(residuals[:, None] * values, values)
    scores += log_weights
    scores[columns[:, None] == columns] = -np.inf
    partners = scores.argmax(1)
    best = _find_largest(scores[np.arange(len(shapes)), partners] + log_weights, _PAIR_COUNT)
    return create_atoms(shapes[best], shapes[partners[best]])


def propose_triples(library: ShapeLibrary, residuals: Residuals) -> Atoms:
    """For each linear shape, the best pair of later ones."""
    shapes = np.flatnonzero(library.is_linear)
    if len(shapes) < 3 or residuals.size * len(shapes) ** 3 > _MAX_TRIPLE_OPERATIONS:
        return create_atoms(shapes[:0])
    values, triples, maxima = library.values[shapes], [], []
    for first in range(len(shapes) - 2):
        later = values[first + 1 :]
        scores = _compute_log_bayes_factors((residuals * values[first])[:, None] * later, later)
        np.fill_diagonal(scores, 0)
        triples.append([first, *np.add(divmod(scores.argmax(), len(later)), first + 1)])
        maxima.append(scores.max())
    return create_atoms(shapes[np.array(triples)[_find_largest(np.array(maxima), _TRIPLE_COUNT)]])


def _score_products(
    library: ShapeLibrary,
    bases: Atoms,
    targets: Float[np.ndarray, "t k n"],
    weights: Float[np.ndarray, " n"],
) -> Float[np.ndarray, "k shapes"]:
    """The sum of squares of each base's weighted `targets` that it explains times each shape."""
    values = multiply_shapes(library, bases)
    multipliers = np.concat([targets * values, [weights * values]])
    weighted_squares = weights * values**2
    scores = np.empty((len(bases), len(library.values)), np.float32)
    step = max(_MIN_BLOCK_SHAPES, BLOCK_VALUES // len(weights))
    for start in range(0, len(library.values), step):
        block = library.values[start : start + step]
        *products, sums = multipliers @ block.T
        norms = weighted_squares @ np.square(block).T
        norms += _RELATIVE_JITTER * (norms + 1) - sums**2 / weights.sum()
        scores[:, start : start + step] = np.square(products).sum(0) / norms
    return scores


def propose_neighbours(
    library: ShapeLibrary,
    residuals: Residuals,
    weights: Float[np.ndarray, " n"],
    atoms: Atoms,
    effects: Float[np.ndarray, "t k n"],
) -> Atoms:
    """Atoms that add a factor to one of `atoms` or replace one, given their weighted `effects`."""
    if not len(atoms):
        return atoms
    parents = _find_largest(np.square(effects).sum((0, 2)), _MAX_PARENTS)
    owners, positions = np.nonzero(atoms[parents] != PADDING)
    reduced = atoms[parents[owners]]
    reduced[np.arange(len(owners)), positions] = PADDING
    reduced = create_atoms(reduced)
    extensible = parents[atoms[parents, -1] == PADDING]
    is_included = np.isin(library.columns, library.columns[atoms[atoms != PADDING]])
    is_parent = np.isin(library.columns, library.columns[atoms[parents, 0]])
    linear = create_atoms(np.flatnonzero(library.is_linear & is_parent))
    # A product that would replace its parent is tested with the parent's effect put back.
    replacing = np.vstack([reduced, atoms[extensible]])
    bases = np.vstack([replacing, remove_duplicates(np.vstack([replacing, linear]))])
    targets = residuals[:, None].repeat(len(bases), 1)
    targets[:, : len(replacing)] += effects[:, np.r_[parents[owners], extensible]]
    noise_variance = np.mean(np.square(residuals) / weights, 0).sum() / weights.sum()
    scores = _score_products(library, bases, targets, weights) / (2 * noise_variance)
    scores += _compute_log_weights(library.factor_weights)
    # A factor from an included column adds no variable, so it is more probable.
    scores -= np.log(is_included.mean()) * is_included
    for factors in bases.T[: MAX_ORDER - 1]:
        columns = np.where(factors == PADDING, PADDING, library.columns[factors])
        scores[columns[:, None] == library.columns] = -np.inf
    best = _find_largest(scores, int(np.clip(_NEIGHBOUR_COUNT // len(bases), *_NEIGHBOUR_RANGE)))
    return create_atoms(bases.repeat(best.shape[1], 0), best.ravel())


def _remove_invalid(library: ShapeLibrary, atoms: Atoms) -> Atoms:
    """The atoms of nonzero prior probability. None has two factors from one column."""
    columns = np.sort(np.where(atoms == PADDING, PADDING, library.columns[atoms]))
    is_repeated = ((columns[:, 1:] == columns[:, :-1]) & (columns[:, 1:] != PADDING)).any(1)
    is_repeated |= (atoms != PADDING).sum(1) > library.max_order
    return atoms[
        ~is_repeated & ((atoms[:, 1] != PADDING) | (library.main_weights[atoms[:, 0]] > 0))
    ]


def propose_atoms(library: ShapeLibrary, regression: Regression, active: Atoms) -> Atoms:
    """The proposals of every test, for `regression` on the `active` atoms."""
    statistics = regression.statistics
    root_weights = statistics.root_weights.T
    effects = regression.coef.T[:, :, None] * statistics.features[regression.active] * root_weights
    residuals = np.float32(statistics.targets.T * root_weights - effects.sum(1))
    proposals = [
        propose_main_effects(library, residuals),
        propose_pairs(library, residuals),
        propose_triples(library, residuals),
        propose_neighbours(
            library, residuals, np.float32(statistics.weights), active, np.float32(effects)
        ),
    ]
    return _remove_invalid(library, np.vstack(proposals))
