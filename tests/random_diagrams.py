"""Random small problems with several decisions, and their values by plain enumeration."""

import itertools
import math

import numpy as np

from woulda import SCM, Problem

MOST_POLICIES = 600


class RandomDiagram:
    """Hidden causes, and for each decision a signal, a natural action, perhaps a mask, and a view."""

    def __init__(self, seed, recall=False, decisions=None):
        rng = self.rng = np.random.default_rng(seed)
        self.sizes, self.tables, self.equations, self.views, self.masks = {}, {}, {}, {}, {}
        allowed, shown, causes = {}, [], []
        for k in range(decisions or rng.integers(2, 4)):
            if k == 0 or rng.random() < 0.3:
                self._chance(f"U{k}", f"U{k}", 2, causes)
                causes.append(f"U{k}")
            signal, action = f"S{k}", f"X{k}"
            self._chance(signal, signal, 2, causes)
            causes.append(signal)
            shown.append(signal)
            remembered = [name for seen, view in self.views.items() for name in (*view, seen)] if recall else []
            view = list(dict.fromkeys([*remembered, *self._some(shown, 2)]))
            size = self.sizes[action] = int(rng.choice([2, 2, 3]))
            if view and rng.random() < 0.3:
                mask = rng.random((self.sizes[view[-1]], size)) < 0.6
                mask[np.arange(len(mask)), rng.integers(size, size=len(mask))] = True
                self.masks[action] = (view[-1], action), mask
                allowed[action] = f"{mask.astype(int).tolist()}[{view[-1]}][{action}] == 1"
            self._chance(action, f"I{k}", size, causes)
            self.views[action] = view
            causes.append(action)
            shown.append(action)
        self.terms = []
        for _ in range(rng.integers(1, 4)):
            scope = list(dict.fromkeys([*self._some(causes, 2), str(rng.choice(list(self.views)))]))
            self.terms.append((scope, rng.integers(-3, 4, [self.sizes[name] for name in scope])))
        self.equations["Y"] = " + ".join(looked_up(table, scope) for scope, table in self.terms)
        scm = SCM(equations=self.equations, hidden=[name for name in causes if name.startswith("U")])
        self.problem = Problem(scm, decisions=self.views, reward="Y", allowed=allowed)
        self.axes = list(self.sizes)
        self.probability = math.prod(self.spread(scope, table) for scope, table in self.tables.values())
        self.reward = sum(self.spread(scope, table) for scope, table in self.terms)

    def _some(self, names, most):
        return self.rng.permutation(names)[: self.rng.integers(most + 1)].tolist()

    def _chance(self, name, axis, size, causes):
        read = self.masks[name][0][:1] if name in self.masks else ()
        parents = list(dict.fromkeys([*self.rng.permutation(causes)[:2].tolist(), *read]))
        self.sizes[axis] = size
        table = self.rng.integers(0, 4, [self.sizes[each] for each in (*parents, axis)]) ** 2.0
        table += table.sum(axis=-1, keepdims=True) == 0
        if read:
            table = np.moveaxis(
                np.moveaxis(table + 0.5, parents.index(*read), -2) * self.masks[name][1], -2, parents.index(*read)
            )
        table /= table.sum(axis=-1, keepdims=True)
        self.tables[axis] = (*parents, axis), table
        self.equations[name] = f"categorical({looked_up(table, parents)})"

    def spread(self, scope, table):
        """A table, with an axis for every variable."""
        ordered = np.transpose(table, np.argsort([self.axes.index(name) for name in scope]))
        return ordered.reshape([self.sizes[name] if name in scope else 1 for name in self.axes])

    def allowed(self, action):
        return self.spread(*self.masks.get(action, ((action,), np.ones(self.sizes[action], bool))))

    def weights(self, rules):
        """The probability of each combination of all variables, under rules that are spread."""
        return self.probability * math.prod(rules)

    def value(self, rules):
        return float((self.weights(rules) * self.reward).sum())

    def natural(self):
        return [self.spread((f"I{x[1:]}", x), np.eye(self.sizes[x])) for x in self.views]

    def uniform(self):
        return [self.allowed(x) / self.allowed(x).sum(axis=self.axes.index(x), keepdims=True) for x in self.views]

    def scope(self, action, sees_intent):
        return [*self.views[action], *[f"I{action[1:]}"] * sees_intent, action]

    def optimum(self, sees_intent):
        """Every rule of all decisions but one, which takes the best action in each view. None if they are too many."""
        scopes = {x: self.scope(x, sees_intent) for x in self.views}
        shapes = {x: [self.sizes[name] for name in scope] for x, scope in scopes.items()}
        counts = {x: shape[-1] ** math.prod(shape[:-1]) for x, shape in shapes.items()}
        *others, last = sorted(counts, key=counts.get)
        if math.prod(counts[x] for x in others) > MOST_POLICIES:
            return None
        options = []
        for x in others:
            *view, size = shapes[x]
            choices = itertools.product(range(size), repeat=math.prod(view))
            rules = (self.spread(scopes[x], np.eye(size)[np.reshape(choice, view)]) for choice in choices)
            options.append([rule for rule in rules if not (rule * ~self.allowed(x)).any()])
        unseen = tuple(place for place, name in enumerate(self.axes) if name not in scopes[last])
        best = -math.inf
        for rules in itertools.product(*options):
            payoff = (self.weights(rules) * self.reward).sum(axis=unseen, keepdims=True)
            best = max(best, np.where(self.allowed(last), payoff, -np.inf).max(axis=self.axes.index(last)).sum())
        return best


def looked_up(table, names):
    return str(table.tolist()) + "".join(f"[{name}]" for name in names)
