"""All that lies between an observation and a greedy action, as one module that can be traced.

It does in torch what `envs.conversion` and `agents.runner` do in NumPy. The check holds it to them.
"""

import math

import torch
from torch import Tensor, nn

from ...agents.agent import Policy
from ...agents.spec import RunSpec
from ...core.spaces import mask_name
from ...envs.layout import Leaf, heads_of, is_channels_first
from ...envs.masks import MASK_KEY
from ...nets.tensors import Tensors
from .ports import STATE, Ports


class Standalone(nn.Module):
    def __init__(self, policy: Policy, spec: RunSpec, ports: Ports) -> None:
        super().__init__()
        self.policy = policy
        self._spec = spec
        self._ports = ports

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        ports = self._ports
        given = dict(zip(ports.inputs, values, strict=True))
        seen = {
            leaf.name: self._read(leaf, given[name]) for name, leaf in ports.observations.items()
        }
        kept = self._stack(seen, given[STATE]) if ports.stacked else []
        if ports.masks:
            seen |= self._masks(given[MASK_KEY])
        for name in self._spec.network.critic_parts(self._spec.spaces):  # no action depends on it
            part = self._spec.spaces.observations[name].stacked(self._spec.env.frame_stack)
            shape = (values[0].shape[0], *part.shape)
            seen[name] = torch.zeros(shape, dtype=getattr(torch, part.dtype))
        size = self._spec.network.state_size
        decision = self.policy.act(seen, given[STATE][:, -size:] if size else None, True)
        kept += [] if decision.state is None else [decision.state]
        actions = [_write(leaf, decision.actions) for leaf in ports.actions.values()]
        return (*actions, torch.cat(kept, 1)) if kept else tuple(actions)

    def _read(self, leaf: Leaf, raw: Tensor) -> Tensor:
        part = self._spec.spaces.observations[leaf.name]
        if part.kind in ("image", "grid") and is_channels_first(leaf.layout.shape, part.kind):
            raw = raw.permute(0, 2, 3, 1)
        values = raw.reshape(-1, *part.shape)
        if part.kind == "categories":
            values = values.long() - torch.tensor(leaf.layout.starts)
        elif part.kind == "grid" and part.span:
            values = values.long() - int(part.span[0])
        return values.to(getattr(torch, part.dtype))

    def _stack(self, seen: Tensors, state: Tensor) -> list[Tensor]:
        """Turns the frames in `seen` into stacks, and returns what the next state holds of them."""
        has_begun = state[:, 0] > 0
        kept = [torch.ones_like(state[:, :1])]
        start = 1
        for name, part in self._ports.stacked.items():
            frame = seen[name].float()
            end = start + math.prod(part.shape)
            stored = state[:, start:end].reshape(-1, *part.shape)
            repeated = torch.cat([frame] * (self._spec.env.frame_stack - 1), -1)
            earlier = stored.where(has_begun.reshape(-1, *[1] * len(part.shape)), repeated)
            stack = torch.cat((earlier, frame), -1)
            kept.append(stack[..., frame.shape[-1] :].flatten(1))
            seen[name] = stack.to(seen[name].dtype)
            start = end
        return kept

    def _masks(self, flat: Tensor) -> Tensors:
        sizes = [part.shape[0] for part in self._ports.masks.values()]
        masks = dict(zip(self._ports.masks, torch.split(flat, sizes, 1), strict=True))
        for head, action in self._spec.spaces.actions.items():
            if action.kind == "choice":  # one must be taken, so forbidding all forbids none
                mask = masks[mask_name(head)]
                masks[mask_name(head)] = mask | ~mask.any(1, keepdim=True)
        return masks


def _write(leaf: Leaf, actions: Tensors) -> Tensor:
    layout = leaf.layout
    heads = [actions[head] for head, _ in heads_of(layout, leaf.name)]
    values = heads[0]
    if layout.sizes:
        values = torch.stack(heads, 1) + torch.tensor(layout.starts)
    elif layout.type == "Box":
        low, high = torch.tensor((layout.low, layout.high), dtype=torch.float64)
        scaled = (high + low) / 2 + (high - low) / 2 * values.double()
        values = scaled.maximum(low).minimum(high)
    return values.to(getattr(torch, layout.dtype)).reshape(-1, *layout.shape)
