"""A graph classifier on batches of changing size. Its layers make the calls that torch_geometric's do."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from tritops.harness.programs.program import Program, Trial, train_step

GRAPHS, CLASSES, HEADS, EDGES_A_NODE = 16, 7, 4, 7


def _spread(index: Tensor, like: Tensor) -> Tensor:
    return index.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def _sum_by(index: Tensor, values: Tensor, groups: int) -> Tensor:
    return values.new_zeros(groups, *values.shape[1:]).scatter_add_(0, _spread(index, values), values)


def _mean_by(index: Tensor, values: Tensor, groups: int) -> Tensor:
    counts = _sum_by(index, values.new_ones(len(values)), groups).clamp(min=1)
    totals = _sum_by(index, values, groups)
    return totals / _spread(counts, totals)


def _max_by(index: Tensor, values: Tensor, groups: int) -> Tensor:
    largest = values.new_zeros(groups, *values.shape[1:])
    return largest.scatter_reduce_(0, _spread(index, values), values, "amax", include_self=False)


def _with_self_loops(edges: Tensor, nodes: int) -> Tensor:
    """Exactly one for each node. The mask makes the number of edges depend on the data."""
    loops = torch.arange(nodes, device=edges.device).view(1, -1).repeat(2, 1)
    return torch.cat([edges[:, edges[0] != edges[1]], loops], 1)


class GCN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.bias = nn.Linear(width, width, bias=False), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = _with_self_loops(edges, len(x))
        ones = x.new_ones(len(source))
        scale = _sum_by(target, ones, len(x)).pow_(-0.5)
        scale.masked_fill_(scale == torch.inf, 0)
        weights = scale[source] * ones * scale[target]
        return _sum_by(target, weights.view(-1, 1) * self.project(x).index_select(0, source), len(x)) + self.bias


class GAT(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.bias = nn.Linear(width, width, bias=False), nn.Parameter(torch.zeros(width))
        self.as_source, self.as_target = (nn.Parameter(torch.randn(1, HEADS, width // HEADS) / 4) for _ in range(2))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        nodes = len(x)
        x = self.project(x).view(nodes, HEADS, -1)
        sent, received = (x * self.as_source).sum(-1), (x * self.as_target).sum(-1)
        source, target = _with_self_loops(edges, nodes)
        scores = functional.leaky_relu(sent.index_select(0, source) + received.index_select(0, target), 0.2)
        weights = (scores - _max_by(target, scores.detach(), nodes).index_select(0, target)).exp()
        weights = weights / (_sum_by(target, weights, nodes) + 1e-16).index_select(0, target)
        return _sum_by(target, weights.unsqueeze(-1) * x.index_select(0, source), nodes).flatten(1) + self.bias


class SAGE(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.neighbours, self.root = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        return self.neighbours(_mean_by(target, x.index_select(0, source), len(x))) + self.root(x)


class Classifier(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gcn, self.norm, self.gat, self.sage = GCN(width), nn.BatchNorm1d(width), GAT(width), SAGE(width)
        self.head = nn.Linear(2 * width, CLASSES)

    def forward(self, x: Tensor, edges: Tensor, graph: Tensor) -> Tensor:
        x = self.norm(self.gcn(x, edges)).tanh()
        x = functional.elu(self.gat(x, edges))
        x = functional.gelu(self.sage(x, edges))
        return self.head(torch.cat([_mean_by(graph, x, GRAPHS), _max_by(graph, x, GRAPHS)], 1))


def training(trial: Trial) -> Program:
    width, most = trial.size(128, 8), trial.size(30_000, 40)
    with torch.device(trial.device):
        model, features = Classifier(width), torch.randn(most, width)
        ends, labels = torch.randint(1 << 30, (2, (EDGES_A_NODE + 1) * most)), torch.randint(CLASSES, (GRAPHS,))
    optimizer, node_counts = torch.optim.Adam(model.parameters(), 1e-3), trial.random_sizes(most // 2, most)

    def step(index: int) -> Tensor:
        nodes = node_counts[index]
        edges = ends[:, : EDGES_A_NODE * nodes + nodes % 5] % nodes  # No fixed multiple of the nodes.
        graph = torch.arange(nodes, device=trial.device) * GRAPHS // nodes
        return train_step(model, optimizer, functional.cross_entropy(model(features[:nodes], edges, graph), labels))

    return Program(model, step)
