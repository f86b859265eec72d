"""Decodes arrivals into a batch."""

import numpy as np

from ..core.codec import Codec, CorruptMember, Decoded
from ..core.errors import CorruptError
from .read_link import Arrival
from .results import Batch


def assemble(codec: Codec, arrivals: list[Arrival]) -> Batch | list[int]:
    """The batch, or the positions of arrivals that are corrupt."""
    limit = min(link.max_decoded_bytes for link in {arrival.link for arrival in arrivals})
    decoded = codec.decode_alike([arrival.payload for arrival in arrivals], limit)
    result = decoded or _decode_each(codec, arrivals)
    if isinstance(result, list):
        return result
    data, lengths = result
    deliveries = [arrival.delivery for arrival in arrivals]
    return Batch(
        data=data,
        lengths=lengths,
        steps=np.array([d.steps for d in deliveries], np.int64),
        policy_versions=np.array([d.policy_version for d in deliveries], np.int64),
        keys=np.array([d.key for d in deliveries], np.int64),
        priorities=np.array([d.priority for d in deliveries], np.float64),
        probabilities=np.array([d.probability for d in deliveries], np.float64),
        table_sizes=np.array([d.table_size for d in deliveries], np.int64),
        redelivered=np.array([d.redelivered for d in deliveries], np.bool_),
    )


def _decode_each(codec: Codec, arrivals: list[Arrival]) -> Decoded | list[int]:
    members = []
    corrupt = []
    for position, arrival in enumerate(arrivals):
        try:
            members.append(codec.parse(arrival.payload, arrival.link.max_decoded_bytes))
        except CorruptError:
            corrupt.append(position)
    if corrupt:
        return corrupt
    try:
        decoded = codec.decode(members)
    except CorruptMember as error:
        return [error.position]
    return [place for place, arrival in enumerate(arrivals) if arrival.is_overwritten()] or decoded
