"""The roles of the matrices that many families have. A family's `roles` joins these, and adds its own."""

from bitmill.graph.roles import Role

Roles = dict[str, Role]  # By a matrix's name, without its layer's number.

ATTENTION: Roles = {"q": Role.ATTENTION, "k": Role.KEY_VALUE, "v": Role.KEY_VALUE, "o": Role.ATTENTION}
MLP: Roles = dict.fromkeys(("gate", "up", "down"), Role.MLP)
EXPERTS: Roles = {
    "router": Role.ROUTER,
    "experts.gate": Role.EXPERT_INPUT,
    "experts.up": Role.EXPERT_INPUT,
    "experts.down": Role.MLP,
}
SHARED_EXPERTS: Roles = dict.fromkeys(("shared.gate", "shared.up", "shared.down"), Role.MLP)
MIXER: Roles = dict.fromkeys(("mixer_in", "mixer_out"), Role.ATTENTION)
# Outside the layers. "merge" joins a drafter's two inputs, and "unmerge" widens its own hidden state for that.
OUTSIDE: Roles = {
    "embedding": Role.EMBEDDING,
    "head": Role.EMBEDDING,
    "merge": Role.BOTTLENECK,
    "unmerge": Role.BOTTLENECK,
    "classifier": Role.CLASSIFIER,
    "before_head": Role.ROTATION,
}
