from collections import namedtuple

from serrate.exporting.torch_private import leaves, map_leaves


def test_torch_still_names_the_leaves_of_a_tree_in_order():
    tree = {"z": [1, namedtuple("Pair", "left right")(2, None)], "a": (3,)}

    def is_leaf(node):
        return node == (3,)

    paths = [("z", "0"), ("z", "1", "left"), ("z", "1", "right"), ("a",)]
    assert list(leaves(tree, is_leaf).items()) == list(zip(paths, [1, 2, None, (3,)], strict=True))
    assert map_leaves(lambda path, _: path[-1], tree, is_leaf) == {"z": ["0", ("left", "right")], "a": "a"}
