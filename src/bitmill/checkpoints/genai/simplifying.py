"""Takes out of a decoder's graph what the engine decides for itself."""

from dataclasses import replace

from bitmill.onnx.graph_view import Node, View


def fix_rope_tables(view: View, *, wants_long: bool) -> int | None:
    """Phi switches its tables when a text grows long. Keeps to one pair, and returns the context that leaves."""
    for switch in [node for node in view.nodes if node.operator == "If"]:
        test = _maker(view, switch.input(0))
        tables = switch.attributes["then_branch" if wants_long else "else_branch"]
        if test and test.operator == "Greater" and view.constants.keys() >= {test.input(1), *tables}:
            for name, table in zip(switch.outputs, tables, strict=True):
                view.constants[name] = view.constants[table]
            view.nodes = [node for node in view.nodes if node not in (switch, test)]
            return None if wants_long else int(view.constants[test.input(1)]().item())
    return None


def unprune_head(view: View) -> None:
    """A pruned head gets only the last token's row."""
    for node in [node for node in view.nodes if node.operator == "Unsqueeze"]:
        last = _maker(view, node.input(0))
        if not last or last.operator != "Gather" or last.attributes != {"axis": 1}:
            continue
        operands = [
            view.constants[name]().tolist() for name in (last.input(1), node.input(1)) if name in view.constants
        ]
        if operands == [-1, [1]]:
            whole = replace(node, operator="Identity", inputs=last.inputs[:1])
            view.nodes = [whole if each is node else each for each in view.nodes if each is not last]


def _maker(view: View, name: str) -> Node | None:
    return next((node for node in view.nodes if name in node.outputs), None)
