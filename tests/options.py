"""A three-state model with any set of options, data for it, and its naive joint density."""

import functools
import inspect
import itertools
import pickle

import dask.bag
import numpy as np
import pandas as pd
from scipy import linalg, sparse, special, stats

import fasthmm
from fasthmm import emissions, transitions

# Options in different tuples of one line are alternatives. All others can be asked for together.
ALTERNATIVES = [
    [("zero_mass",), ("lags",), ("hamilton",)],
    [("logit",), ("continuous", "exact", "rates_on"), ("semi_markov", "max_duration"), ("sparse",)],
    [("labels",), ("mask",), ("names",)],
]
OPTIONS = [option for line in ALTERNATIVES for each in line for option in each] + [
    *("regression", "independent", "category", "stationary", "must_end", "fixed", "tied"),
    *("prior", "transcripts", "groups", "gaps", "weights", "bag"),
]
NAMES, TAGS = np.array(["calm", "mild", "wild"]), np.array(["a", "b"])
TAG_CHANCES = np.array([[0.7, 0.3], [0.5, 0.5], [0.2, 0.8]])
LEVELS, SLOPES, MEMORY, ZERO_MASS = np.array([0, 5, 10.0]), np.array([0.3, -0.2]), 0.2, 0.1
STAYS, LONGEST = np.array([4, 4, 3.0]), 9
PATHS = functools.cache(lambda n_rows: np.array(list(itertools.product(range(3), repeat=n_rows))))


def combinations(size):
    def is_possible(options):
        lines = ([each for each in line if set(each) & set(options)] for line in ALTERNATIVES)
        return all(len(chosen) < 2 for chosen in lines)

    return list(filter(is_possible, itertools.combinations(OPTIONS, size)))


class Case:
    """Each option is a Boolean attribute. `options` also has those that they imply."""

    def __init__(self, options, seed=0):
        self.options, self.seed = (on := set(options)), seed
        on |= {"continuous"} if on & {"exact", "rates_on"} else set()
        on |= {"semi_markov"} if "max_duration" in on else set()
        if "category" in on and not on & {"regression", "logit", "rates_on"}:
            has_none = on & {"semi_markov", "sparse", "must_end", "transcripts"}
            on.add("rates_on" if "continuous" in on else "regression" if has_none else "logit")
        on |= {"covariates"} if on & {"regression", "logit", "continuous"} else set()
        vars(self).update({option: option in on for option in [*OPTIONS, "covariates"]})
        self.on = ["z", "site"][: 1 + self.category]
        self.slopes = SLOPES[: len(self.on)]
        self.levels = 1.4 + LEVELS / 3 if self.zero_mass else LEVELS
        self.n_lags, self.prefix = int(self.lags or self.hamilton), "y." * self.independent
        self.start = np.array([1.0, 0, 0] if self.must_end else [0.6, 0.4, 0])
        self.matrix = np.array([[0.8, 0.15, 0.05], [0.05, 0.8, 0.15], [0.2, 0.1, 0.7]])
        if self.must_end or self.exact:
            self.matrix = np.array([[0.85, 0.15, 0], [0, 0.85, 0.15], [0, 0, 1]])
        elif self.sparse or self.continuous:
            self.matrix = np.array([[0.85, 0.15, 0], [0.1, 0.75, 0.15], [0.3, 0, 0.7]])
        self.jumps = self.matrix * (1 - np.eye(3))

    # The model.

    def family(self, is_set):
        def given(**values):
            return values if is_set else {}

        levels, ones = self.levels[:, None], np.ones((3, 1))
        if self.zero_mass:
            rates = {} if self.regression else given(lambdas=np.exp(levels))
            family = emissions.Poisson(**rates, zero_mass=ZERO_MASS * ones if is_set else True)
        elif self.n_lags:
            values = given(coefficients=np.full((3, 1, 1, 1), MEMORY), covars=ones[:, None])
            values |= given(**{"means" if self.hamilton else "intercepts": levels})
            form = "mean" if self.hamilton else "intercept"
            family = emissions.Autoregressive(order=1, form=form, **values)
        else:
            means = {} if self.regression else given(means=levels)
            family = emissions.Gaussian(**means, **given(covars=ones))
        if self.regression:
            values = given(coefficients=np.hstack([levels, ones * self.slopes])[:, None])
            family = emissions.Regression(family, on=self.on, **values)
        if not self.independent:
            return family
        table = given(emissionprob=pd.DataFrame(TAG_CHANCES, columns=TAGS))
        return emissions.Independent({"y": family, "tag": emissions.Categorical(**table)})

    def chain(self):
        """The transition model with its parameters, and without."""
        slopes = (self.jumps > 0)[:, :, None] * self.slopes
        if self.logit:
            odds = np.log(
                np.where(self.jumps > 0, self.matrix / self.matrix.diagonal()[:, None], 1)
            )
            coefs = np.dstack([odds, slopes])
            return transitions.Logit(self.on, coefs, self.matrix), transitions.Logit(self.on)
        if self.continuous:
            settings = {"exact": {2: "died"} if self.exact else (), "allowed": self.jumps > 0}
            blank = transitions.ContinuousTime("time", **settings, on=self.on * self.rates_on)
            values = {"rate_slopes": slopes} if self.rates_on else {}
            return blank.replace(rates=self.jumps, **values), blank
        if self.semi_markov:
            longest = LONGEST if self.max_duration else None
            blank = transitions.SemiMarkov(emissions.Poisson(), max_duration=longest)
            values = {"durations": emissions.Poisson(STAYS[:, None]), "transmat": self.switches}
            return blank.replace(**values), blank
        if self.sparse:
            return (transitions.Constant(sparse.csr_array(self.matrix)),) * 2
        return transitions.Constant(self.matrix), transitions.Constant()

    @property
    def switches(self):
        jumps = self.jumps + [[0], [0], [not self.jumps[2].any()]] * np.eye(3)[0]
        return jumps / jumps.sum(axis=1, keepdims=True)

    @functools.cached_property
    def constraints(self):
        """On the emissions and the transitions, and such that the true values obey them."""
        fixed, tied, nan = {}, {}, np.nan
        level = "lambdas" if self.zero_mass else "intercepts" if self.lags else "means"
        self.level = self.prefix + ("coefficients" if self.regression else level)
        if self.regression:
            fixed[self.level] = np.full((3, 1, 1 + len(self.on)), nan)
            fixed[self.level][1, 0, 0] = self.levels[1]
        else:
            fixed[self.level] = [nan, np.exp(self.levels[1]) if self.zero_mass else LEVELS[1], nan]
        tied[self.prefix + ("zero_mass" if self.zero_mass else "covars")] = True
        pair, first = np.array([[-1, 0, -1], [-1, -1, 0], [-1, -1, -1]]), np.full((3, 3), nan)
        first[0, 1] = 1
        if self.logit:
            coefs = self.chain()[0].transition_coefs
            fixed["transition_coefs"] = np.dstack([first * nan, first[..., None] * coefs[..., 1:]])
            tied["transition_coefs"] = np.dstack([pair, *[np.full((3, 3), -1)] * len(self.on)])
        elif self.semi_markov:
            fixed["durations.lambdas"], tied["durations.lambdas"] = [nan, nan, STAYS[2]], [0, 0, 1]
        else:
            name = "rates" if self.continuous else "transmat"
            fixed[name], tied[name] = first * self.matrix, pair
        return {"fixed": fixed if self.fixed else None, "tied": tied if self.tied else None}

    def model(self, is_set=True, **settings):
        """The true model, or one that is to be fitted from scratch."""
        settings = self.constraints | {"stationary": self.stationary, "random_state": 0} | settings
        settings |= {"transmat_prior": 1 + (self.matrix > 0)} if self.prior else {}
        model = fasthmm.HMM(
            3, self.family(is_set), transitions=self.chain()[not is_set], **settings
        )
        if is_set:
            model.init_params = ""
            if not self.stationary:
                model.startprob_ = self.start
            if self.names:
                model.state_names_ = NAMES
            if self.category:
                model.covariate_levels_ = {"site": ["north", "south"]}
        return fasthmm.left_to_right(model, must_end=True) if self.must_end else model

    # The data, as one frame for each sequence.

    def draw(self, lengths, longest_stay=8):
        rng = np.random.default_rng(self.seed)
        return [self._sequence(i, n, longest_stay, rng) for i, n in enumerate(lengths)]

    def _sequence(self, index, n_rows, longest_stay, rng):
        if self.must_end or self.exact:
            last = n_rows - 1 if self.exact else rng.integers(n_rows // 2 + 1, n_rows)
            path = np.searchsorted([rng.integers(2, last), last], np.arange(n_rows), "right")
        else:
            visits = [index % 2]
            while len(visits) < n_rows:
                visits.append(rng.choice(3, p=self.switches[visits[-1]]))
            stays = rng.integers(1, longest_stay, n_rows, endpoint=True)
            stays[0] = max(stays[0], 2)  # So that the start also holds after one lag.
            path = np.repeat(visits, stays)[:n_rows]
        rows = {"path": path, "known": np.where(np.arange(n_rows) % 5 == 2, path, -1)}
        rows |= {"z": rng.normal(size=n_rows), "site": rng.choice(["north", "south"], n_rows)}
        rows |= {"time": rng.uniform(0.5, 1.5, n_rows).cumsum(), "died": path == 2}
        rows["tag"] = TAGS[(rng.random(n_rows) < TAG_CHANCES[path, 1]) * 1].astype(object)
        y, noise = (
            self.levels[path] + self.regression * self._effects(rows),
            rng.normal(size=n_rows),
        )
        for t in range(1, n_rows * self.n_lags):
            noise[t] += MEMORY * (noise[t - 1] + self.lags * y[t - 1])
        counts = rng.poisson(np.exp(y)) * (rng.random(n_rows) > ZERO_MASS)
        rows["y"] = counts * 1.0 if self.zero_mass else y + noise
        if self.gaps:
            rows["y"][1 + index % 2 :: 7], rows["tag"][2::4] = np.nan, None
        return pd.DataFrame(rows)

    def _effects(self, rows):
        return (
            np.column_stack([rows["z"], rows["site"] == "south"])[:, : len(self.on)] @ self.slopes
        )

    def allowed(self, rows):
        """The states that each row may be in, as `states=` tells."""
        known = rows["known"].to_numpy()[:, None]
        if self.mask:
            return (known < 0) | (np.arange(3) != (known + 1) % 3)
        return (known < 0) | (np.arange(3) == known) | (not (self.labels or self.names))

    def transcript(self, rows):
        return [state for state, _ in itertools.groupby(rows["path"][int(self.lags) :])]

    def arguments(self, sequences):
        """All that a method may take, and for each of the sequences' rows, where it has gone."""
        rows, lengths = pd.concat(sequences, ignore_index=True), list(map(len, sequences))
        ids, order = np.repeat(np.arange(len(lengths)), lengths), np.arange(len(rows))
        if self.groups:  # The first rows of all sequences, then the second ones, and so on.
            order = np.concatenate([np.arange(n) for n in lengths]).argsort(kind="stable")
            rows = rows.iloc[order]
        columns = ["y", "tag"][: 1 + self.independent]
        given = {"X": rows[columns]} | (
            {"groups": -ids[order]} if self.groups else {"lengths": lengths}
        )
        if self.bag:
            given["X"] = dask.bag.from_sequence(
                [each[columns] for each in sequences], npartitions=2
            )
            given.pop("lengths", None)
        if self.covariates:
            given["covariates"] = rows[["z", "site", "time", "died"]]
        if self.labels or self.names or self.mask:
            known = np.append(NAMES, None)[rows["known"]] if self.names else rows["known"]
            given["states"] = self.allowed(rows) if self.mask else known
        if self.transcripts:
            spelt = NAMES if self.names else np.arange(3)
            given["transcripts"] = [spelt[self.transcript(each)] for each in sequences]
        if self.weights:
            given["sample_weight"] = np.resize([1, 2, 0, 1, 3], len(lengths))
        return given, order.argsort()

    # The naive twin.

    def matrices(self, rows):
        """The transitions into each row."""
        effects = np.exp(self._effects(rows))[:, None, None]
        if self.logit:
            odds = self.jumps * effects + self.matrix * np.eye(3)
            return odds / odds.sum(axis=2, keepdims=True)
        if not self.continuous:
            return np.tile(self.matrix, (len(rows), 1, 1))
        rates = self.jumps * np.roll(effects, 1, axis=0) ** self.rates_on
        rates -= rates.sum(axis=2, keepdims=True) * np.eye(3)
        matrices = linalg.expm(rates * np.diff(rows["time"], prepend=0)[:, None, None])
        for t in range(len(rows) * self.exact):
            death = matrices[t, :, :2] @ rates[t, :2, 2]
            matrices[t] = (
                np.outer(death, [0, 0, 1]) if rows["died"].iloc[t] else matrices[t] * [1, 1, 0]
            )
        return matrices

    def chances(self, rows, paths):
        """p(path), for paths that begin after the rows which have no state."""
        matrices = self.matrices(rows)[int(self.lags) :]
        first = self.switches if self.semi_markov else matrices[0]
        start = np.linalg.matrix_power(first, 999)[0] if self.stationary else self.start
        if not self.semi_markov:
            steps = matrices[np.arange(1, len(matrices)), paths[:, :-1], paths[:, 1:]]
            return start[paths[:, 0]] * steps.prod(axis=1)
        exactly = stats.poisson.pmf(np.arange(LONGEST if self.max_duration else 60), STAYS[:, None])
        tables = [exactly / exactly.sum(axis=1, keepdims=True)]
        for _ in range(2):  # p(at least so long), and the same for a stay that is under way.
            tables.append(tables[-1][:, ::-1].cumsum(axis=1)[:, ::-1])
        start = start / (start @ tables[2][:, 0]) if self.stationary else start
        chances = start[paths[:, 0]]
        for at, path in enumerate(paths.tolist()):
            stays = [(state, len(list(run))) for state, run in itertools.groupby(path)]
            for i, (state, length) in enumerate(stays):
                n_open_ends = (i == 0 and self.stationary) + (i == len(stays) - 1)
                chances[at] *= tables[n_open_ends][state, length - 1]
                chances[at] *= first[stays[i - 1][0], state] if i else 1
        return chances

    def emitted(self, rows, paths):
        """For each path and row: the density of the row, and the mean and mid-quantile of y."""
        y = rows["y"].to_numpy()
        means = self.levels[paths] + self.regression * self._effects(rows)[int(self.lags) :]
        if self.n_lags:
            means = means[:, int(self.hamilton) :] + MEMORY * (
                y[:-1] - self.hamilton * means[:, : len(y) - 1]
            )
        y, tags = y[self.n_lags :], rows["tag"][self.n_lags :]
        if self.zero_mass:
            rates, share = np.exp(means), 1 - ZERO_MASS
            density = ZERO_MASS * (y == 0) + share * stats.poisson.pmf(y, rates)
            means, below = share * rates, ZERO_MASS + share * special.pdtr(y, rates) - density / 2
        else:
            density, below = stats.norm.pdf(y - means), special.ndtr(y - means)
        density = np.where(np.isnan(y - means), 1, density)
        if self.independent:
            table = np.column_stack([TAG_CHANCES, np.ones(3)])
            density *= table[paths[:, -len(y) :], np.where(tags.isna(), 2, tags == "b")]
        return density, means, below

    def joint(self, rows, *, ends=True, follows=True, sees_last=True):
        """All paths, and p(rows, path, what is known of it) for each."""
        paths = PATHS(len(rows) - self.lags)
        allowed = self.allowed(rows)[int(self.lags) :]
        allowed[-1] &= [not (self.must_end and ends)] * 2 + [True]
        factors = allowed[np.arange(len(allowed)), paths] * 1.0
        density = self.emitted(rows, paths)[0]
        factors[:, -density.shape[1] :] *= density
        joint = self.chances(rows, paths) * factors[:, : None if sees_last else -1].prod(axis=1)
        if self.transcripts and follows:
            visits = ([state for state, _ in itertools.groupby(path)] for path in paths.tolist())
            joint *= list(map(self.transcript(rows).__eq__, visits))
        return paths, joint


@functools.cache
def _parameters(function):
    return inspect.signature(function).parameters


def _state(model):
    return pickle.dumps({name: x for name, x in vars(model).items() if "monitor" not in name})


def call(method, given, /, **options):
    """Call a method with those of the arguments that it has. A refusal must change nothing."""
    names = _parameters(getattr(method, "__func__", method))
    owner = getattr(method, "__self__", options.get("model"))
    before = _state(owner)
    try:
        return method(**{name: value for name, value in given.items() if name in names} | options)
    except ValueError:
        assert _state(owner) == before
        raise
