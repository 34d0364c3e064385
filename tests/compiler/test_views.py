"""A write through a view reaches its source, and a view sees what is written to its source."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.compiler.stepping import refusal_of


def ring(self):
    self.kept[self.updates % 4].copy_(self.x[0])


def counts(self):
    self.kept[1][self.at].add_(1)


def column(self):
    self.kept[1:, self.at].mul_(0.5).add_(self.x[:3, 0])


def index_of_an_index(self):
    self.kept[self.at][self.updates % 4].add_(self.x[0, 0])


def assignment_to_a_row(self):
    row = self.kept[self.at]
    row[1:3] = self.x[0, :2]
    row += 1


def as_out(self):
    torch.add(self.x[0], self.kept[0], out=self.kept[self.at])


def through_data(self):
    self.kept[self.at].data.view(2, 2).t().add_(self.x[:2, :2])


def in_a_list(self):
    torch._foreach_add_([self.kept[self.at], self.kept[3 - self.at]], [self.x[0], self.x[1]])


def source_written_later(self):
    row = self.kept[self.at]
    half = row[:2]
    self.kept.add_(self.x[:4])
    self.kept[0, :2].add_(half.clone() * 0.1)


def two_views_that_meet(self):
    row, again = self.kept[self.at], self.kept[self.updates % 4]
    row.add_(self.x[0])
    again.mul_(0.5)
    row.add_(1)


def pointer_moved_first(self):
    row = self.kept[self.built]
    self.built.add_(1).remainder_(4)
    row.copy_(self.x[0])


def with_gradients(self):
    x = self.x.clone().requires_grad_()
    y = x * 2
    row, other = y[self.at], y[self.updates % 4]
    row.mul_(x[5])
    self.kept.add_(torch.autograd.grad(y.square().sum() + other.sum(), x)[0][2:])


def under_no_grad(self):
    weight = self.kept.detach().requires_grad_()
    with torch.no_grad():
        weight[self.at].sub_(self.x[0])


def statistics_in_a_row(self):
    functional.batch_norm(self.x, self.kept[self.at], torch.ones(4), training=True)


def kept_for_later(self):
    if not hasattr(self, "row"):
        self.row = self.kept[self.at]
    self.row.add_(self.x[0])


def augmented(self):
    self.kept[self.updates % 4, 1] += self.x[0, 0]


def queue(self):
    self.kept[:, :-1] = self.kept[:, 1:]
    self.kept[:, -1] = self.x[0]
    self.kept[:, 0] += self.kept[:, 2]


def results_are_not_views(self):
    x = self.x[:4].clone()
    for result in (x.rot90(0), x.nansum(()), torch.block_diag(x), x.hardshrink(0), x.flip(())):
        result.add_(1)
    self.kept.add_(x)


COMPILED = [
    *(ring, counts, column, index_of_an_index, assignment_to_a_row, as_out, through_data),
    *(in_a_list, source_written_later, two_views_that_meet, pointer_moved_first, with_gradients),
    *(under_no_grad, statistics_in_a_row, kept_for_later, augmented, results_are_not_views),
    queue,
]


@pytest.mark.parametrize("update", COMPILED)
def test_it_is_compiled_and_writes_what_torch_does(update):
    assert refusal_of(update, lambda: torch.tensor(1)) is None


def into_a_new_array(self):
    self.kept.add_(torch.from_numpy(np.zeros(4, np.float32)).add_(self.x[0]))


def turns_its_state(self):
    self.kept.t_()[0].add_(self.x[0])


def overlapping(self):
    self.kept[:, 1:] = self.kept[:, :-1]
    self.kept[:, 0] = self.x[0]


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (into_a_new_array, "NumPy array"),
        (turns_its_state, "changes kept"),
        (overlapping, "also reads"),
    ],
)
def test_it_steps_aside(update, cause):
    assert cause in refusal_of(update)
