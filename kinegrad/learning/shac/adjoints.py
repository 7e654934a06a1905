"""The backward pass between two steps: discounting, clipping, and mixing in the critic's gradient.

Let ∇G be the adjoint that arrives from the later steps through the physics, and ∇V the gradient of
the critic's value. The step before receives

    gamma [ w ∇G + (1 - w) ∇V ],    w = lambda c,

where c ≤ 1 is the factor that clips the norm of ∇G. So the critic stands in for whatever clipping
removes. With c = 1 this is the gradient of the λ-return in `actor_loss.py`.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.learning.shac.clipping import clip_factors, per_env_norms, scale_per_env


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def mix_adjoints(discount: Any, clip: float, obs: Any, state: Any, trace: Array) -> Any:
    """The identity, which returns `(obs, state)` for the next step and `obs` again for the critic.

    obs: a pytree of all that the critic sees and an action affects.
    discount: gamma. clip: the limit for `clip_factors`. trace (environments,): lambda.
    """
    return (obs, state), obs


def _forward(discount: Any, clip: float, obs: Any, state: Any, trace: Array) -> Any:
    return ((obs, state), obs), (discount, trace)


def _backward(clip: float, residuals: Any, cotangents: Any) -> Any:
    (discount, trace), (physics_adjoint, value_gradient) = residuals, cotangents
    weight = trace * clip_factors(per_env_norms(physics_adjoint), clip)
    obs_adjoint, state_adjoint = scale_per_env(discount * weight, physics_adjoint)
    from_critic = scale_per_env(discount * (1 - weight), value_gradient)
    return None, jax.tree.map(jnp.add, obs_adjoint, from_critic), state_adjoint, None


mix_adjoints.defvjp(_forward, _backward)
