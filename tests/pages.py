"""Reading the HTML that the views make, and a model whose every name is markup."""

import json
from html.parser import HTMLParser

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# Each would make an element named "injected", run a script, or be typeset, if it were not kept as text.
ODD_NAME = """<injected onload="alert(1)">'"&amp;</script></title></textarea><!-- {{7*7}} %{x} $a$ \\N \x07 */ 名"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append(data)

    @property
    def text(self):
        return " ".join("".join(self._texts).split())

    def attributes(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    def messages(self, action):
        """What the page's controls for this action would send."""
        return [message for message in map(json.loads, self.attributes("data-do")) if message["action"] == action]


def oddly_named_model():
    x, y, weight, size = (f"{ODD_NAME} {role}" for role in ("x", "y", "weight", "size"))
    layer = ODD_NAME.replace("/", "|")
    nodes = [
        helper.make_node("MatMul", [x, weight], ["product"], name=f"{layer}/{ODD_NAME} first"),
        helper.make_node("Relu", ["product"], ["positive"], name=f"{layer}/second"),
        helper.make_node("Tanh", ["positive"], [y], name=f"{ODD_NAME} last"),
    ]
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [size, 64])] for name in (x, y))
    weights = [numpy_helper.from_array(np.eye(64, dtype=np.float32), weight)]
    graph = helper.make_graph(nodes, ODD_NAME, inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
