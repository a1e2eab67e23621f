"""One small use of every Optax factory and per-step utility, for any Optax-like module.

The tests cross it with each invariant; the `optax_names` case measures its rows that recompile.
Arguments are filled in by their names, so a row lists only what is special about it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Step = Callable[[Any, dict[str, Any]], tuple[Any, Any]]


def _under(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


RECOMPILING = [
    *"""radam scale_by_radam lbfgs scale_by_lbfgs scale_by_backtracking_linesearch
    scale_by_zoom_linesearch MultiSteps apply_if_finite conditionally_mask conditionally_transform
    inject_hyperparams value_and_grad_from_state periodic_update power_iteration
    matrix_inverse_pth_root nnls assignment.hungarian_algorithm projections.projection_l1_ball
    ctc_loss ctc_loss_with_forward_probs microbatch microbatching.micro_vmap
    microbatching.micro_grad""".split(),
    *_under("contrib.", "muon galore scale_by_muon scale_by_galore prodigy dadapt_adamw"),
    *_under("contrib.", "momo_adam momo reduce_on_plateau sophia mechanize"),
    *_under("experimental.aggregating.", "process add_mean_variance_to_opt"),
]

FACTORIES = [
    *_under(
        "",
        """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan adaptive_grad_clip
        add_decayed_weights add_noise amsgrad apply_every apply_if_finite centralize chain clip
        clip_by_block_rms clip_by_global_norm conditionally_mask conditionally_transform ema flatten
        freeze fromage identity inject_hyperparams inject_stateful_hyperparams
        keep_params_nonnegative lamb lars lbfgs lion lookahead masked measure_with_ema monitor
        MultiSteps nadam nadamw named_chain noisy_sgd normalize_by_update_norm novograd
        optimistic_adam optimistic_adam_v2 optimistic_gradient_descent partition polyak_sgd radam
        rmsprop rprop scale scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan
        scale_by_amsgrad scale_by_backtracking_linesearch scale_by_belief
        scale_by_distance_over_gradients scale_by_factored_rms scale_by_lbfgs scale_by_learning_rate
        scale_by_lion scale_by_novograd scale_by_optimistic_gradient scale_by_param_block_norm
        scale_by_param_block_rms scale_by_polyak scale_by_radam scale_by_rms scale_by_rprop
        scale_by_rss scale_by_schedule scale_by_sign scale_by_sm3 scale_by_stddev
        scale_by_trust_ratio scale_by_yogi scale_by_zoom_linesearch selective_transform set_to_zero
        sgd sign_sgd signum sm3 snapshot stateless stateless_with_tree_map trace
        with_extra_args_support yogi zero_nans""",
    ),
    *_under(
        "contrib.",
        """acprop ademamix adopt cocob dadapt_adamw differentially_private_aggregate dog dowg dpsgd
        galore hutchinson_estimator_diag_hessian madgrad mechanize momo momo_adam muon normalize
        prodigy reduce_on_plateau sam scale_by_acprop scale_by_ademamix scale_by_adopt
        scale_by_cocob scale_by_galore scale_by_madgrad scale_by_muon scale_by_simplified_ademamix
        schedule_free schedule_free_adamw schedule_free_sgd simplified_ademamix sophia
        split_real_and_imaginary""",
    ),
    *_under(
        "experimental.aggregating.",
        """accumulate_avg_updates add_mean_variance_to_opt average_incrementally_updates
        average_per_element_updates get_per_element_mean_and_sum_sq_diff_grads process
        track_per_element_mean_and_variance_with_ema""",
    ),
]

SCHEDULES = _under(
    "",
    """constant_schedule cosine_decay_schedule cosine_onecycle_schedule exponential_decay
    join_schedules linear_onecycle_schedule linear_schedule piecewise_constant_schedule
    piecewise_interpolate_schedule polynomial_schedule sgdr_schedule warmup_constant_schedule
    warmup_cosine_decay_schedule warmup_exponential_decay_schedule""",
)

UTILITIES = [
    *_under(
        "",
        """apply_updates convex_kl_divergence cosine_distance cosine_similarity ctc_loss
        ctc_loss_with_forward_probs generalized_kl_divergence global_norm hinge_loss huber_loss
        incremental_update init_empty_state kl_divergence l2_loss log_cosh matrix_inverse_pth_root
        microbatch multi_normal nnls ntxent per_example_global_norm_clip per_example_layer_norm_clip
        periodic_update power_iteration safe_increment safe_norm safe_root_mean_squares
        safe_softmax_cross_entropy scale_gradient sigmoid_binary_cross_entropy sigmoid_focal_loss
        skip_large_updates skip_not_finite smooth_labels softmax_cross_entropy
        softmax_cross_entropy_with_integer_labels squared_error value_and_grad_from_state
        contrib.schedule_free_eval_params perturbations.make_perturbed_fun""",
    ),
    *_under("assignment.", "base_hungarian_algorithm hungarian_algorithm"),
    *_under(
        "experimental.aggregating.",
        "get_batch_size_from_per_elt_updates get_unbiased_mean_and_variance_ema",
    ),
    *_under(
        "losses.",
        """binary_dice_loss dice_loss kl_divergence_with_log_targets make_fenchel_young_loss
        multiclass_generalized_dice_loss multiclass_hinge_loss multiclass_perceptron_loss
        multiclass_sparsemax_loss perceptron_loss poly_loss_cross_entropy ranking_softmax_loss
        sparsemax_loss triplet_margin_loss""",
    ),
    *_under("microbatching.", "micro_grad micro_vmap reshape_batch_axis"),
    *_under(
        "projections.projection_",
        """box halfspace hypercube hyperplane l1_ball l1_sphere l2_ball l2_sphere linf_ball
        non_negative simplex vector""",
    ),
    *_under("second_order.", "fisher_diag hessian_diag hvp"),
    *_under("transforms.", "unitwise_clip unitwise_norm"),
]

_PER_EXAMPLE = """differentially_private_aggregate dpsgd add_mean_variance_to_opt process
average_incrementally_updates average_per_element_updates
get_per_element_mean_and_sum_sq_diff_grads"""


def find(optax: Any, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), optax)


def batch(step: int) -> dict[str, Any]:
    """The data of one step: new values each time, and the same shapes."""
    rng = np.random.default_rng(step)
    x, y = rng.normal(size=(2, 4, 3)).astype(np.float32)
    probabilities = np.exp(y) / np.exp(y).sum(-1, keepdims=True)
    spd = x.T @ x + np.eye(3, dtype=np.float32)
    data = {"x": x, "y": y, "p": probabilities, "spd": spd, "step": np.int32(step)}
    classes, no_padding = rng.integers(0, 3, 4, np.int32), np.zeros((1, 4), np.float32)
    ctc = x[None], no_padding, classes[None, :2] % 2 + 1, no_padding[:, :2]
    return jax.device_put({**data, "classes": classes, "ctc": ctc})


def start() -> dict[str, jax.Array]:
    weights = np.random.default_rng(99).uniform(0.5, 1.5, (3, 3)).astype(np.float32)
    return jax.device_put({"b": np.full(3, 0.5, np.float32), "w": weights})


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)


_value_and_grad = jax.jit(jax.value_and_grad(loss))
_example_grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))


def _fill(fn: Callable[..., Any], known: dict[str, Any], **given: Any) -> Any:
    required = [p.name for p in inspect.signature(fn).parameters.values() if p.default is p.empty]
    return fn(**{name: known[name] for name in required if name not in given}, **given)


def _every_other(step: jax.Array) -> jax.Array:
    return step % 2 == 0


def _halve(updates: Any, params: Any = None) -> Any:
    return jax.tree.map(lambda leaf: leaf / 2, updates)


def build(optax: Any, name: str) -> Any:
    """The transformation or schedule of row `name`."""
    fn, short = find(optax, name), name.rpartition(".")[2]
    adam, sgd, ramp = optax.adam(0.01), optax.sgd(0.01), optax.linear_schedule(0.1, 0.01, 4)
    if short == "chain":
        return fn(optax.clip(1.0), adam)
    if short == "named_chain":
        return fn(("clip", optax.clip(1.0)), ("adam", adam))
    if short.startswith("inject_"):
        return fn(optax.novograd)(learning_rate=ramp)
    mask, aggregating = {"b": False, "w": True}, optax.experimental.aggregating
    cosine = {"init_value": 0.0, "peak_value": 0.1, "warmup_steps": 1, "decay_steps": 3}
    known: dict[str, Any] = {
        **dict.fromkeys(["learning_rate", "step_size", "eta", "end_value", "clipping"], 0.01),
        **dict.fromkeys(["max_delta", "threshold", "max_norm", "l2_norm_clip", "gamma"], 0.5),
        **dict.fromkeys(["decay", "decay_rate", "slow_step_size", "noise_multiplier"], 0.9),
        **dict.fromkeys(["value", "init_value", "peak_value"], 0.1),
        **dict.fromkeys(["sync_period", "every_k_schedule", "max_consecutive_errors", "power"], 2),
        **dict.fromkeys(["accumulation_steps", "warmup_steps"], 2),
        **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 5),
        **dict.fromkeys(["decay_steps", "transition_steps"], 10),
        **dict.fromkeys(["inner", "opt", "tx", "optimizer", "fast_optimizer"], adam),
        **dict.fromkeys(["base_optimizer", "adv_optimizer", "postprocessor"], sgd),
        **{"mask": mask, "freeze_mask": mask, "should_transform_fn": _every_other, "f": _halve},
        **{"measure": _halve, "measure_name": "half", "measures": {"z": sgd, "a": _halve}},
        **{"transforms": {"a": adam, "s": sgd}, "param_labels": {"b": "a", "w": "s"}},
        **{"step_size_fn": ramp, "schedules": [ramp, ramp], "boundaries": [3], "per_elt_axis": 0},
        **{"interpolate_type": "linear", "cosine_kwargs": [cosine, cosine]},
        "preprocessor": optax.identity(),
        "aggregator": aggregating.average_incrementally_updates(0, 2),
    }
    matrix = optax.contrib.MuonDimensionNumbers()
    special: dict[str, dict[str, Any]] = {
        **dict.fromkeys(["add_noise", "noisy_sgd", "dpsgd"], {"key": 0}),  # noqa: RUF024
        "differentially_private_aggregate": {"key": 0},
        "adadelta": {"learning_rate": 0.5},
        "add_decayed_weights": {"weight_decay": 0.1},
        "scale_by_learning_rate": {"learning_rate": 0.1},
        "momo": {"adapt_lower_bound": True},
        "scale_by_muon": {"weight_dimension_numbers": {"w": matrix}},
        "galore": {"rank": 2},
        "scale_by_galore": {"rank": 2},
        "piecewise_constant_schedule": {"boundaries_and_scales": {2: 0.5}},
        "piecewise_interpolate_schedule": {"boundaries_and_scales": {4: 0.5}},
    }
    return _fill(fn, known, **special.get(short, {}))


def _optimizer(optax: Any, name: str) -> tuple[Any, Step]:
    tx, short, params = build(optax, name), name.rpartition(".")[2], start()
    if short == "lookahead":
        params = optax.LookaheadParams(params, start())

    def step(state: Any, data: dict[str, Any]) -> tuple[Any, Any]:
        point, examples = getattr(params, "fast", params), (data["x"], data["y"])
        point = _shifted(point, data["step"])
        value, grads = _value_and_grad(point, *examples)
        extra: dict[str, Any] = {}
        if "linesearch" in short or short == "lbfgs":
            extra = {"value": value, "grad": grads, "value_fn": lambda p: loss(p, *examples)}
            grads = grads if short == "lbfgs" else _descent(grads)
        elif "polyak" in short or short in ("momo", "momo_adam", "reduce_on_plateau"):
            extra = {"value": value}
        elif short in ("sophia", "hutchinson_estimator_diag_hessian"):
            extra = {"obj_fn": lambda p: loss(p, *examples)}
        elif short.startswith("track_"):
            extra = {"sum_sq_diff_grads": point, "sample_size": 4}
        elif short in _PER_EXAMPLE.split():
            grads = _example_grads(point, *examples)
        if short == "scale_by_muon":  # It takes matrices alone.
            return tx.update({"w": grads["w"]}, state)
        return tx.update(grads, state, params if short == "lookahead" else point, **extra)

    return tx.init({"w": params["w"]} if short == "scale_by_muon" else params), step


_shifted = jax.jit(lambda tree, step: jax.tree.map(lambda x: x - jnp.sin(step / 20), tree))
_descent = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree))


def _utility(optax: Any, name: str) -> tuple[Any, Step]:
    fn, short, params = find(optax, name), name.rpartition(".")[2], start()
    owner = {
        "value_and_grad_from_state": "lbfgs",
        "schedule_free_eval_params": "contrib.schedule_free",
        "get_unbiased_mean_and_variance_ema": "experimental.aggregating.add_mean_variance_to_opt",
    }.get(short)
    state, advance = _optimizer(optax, owner) if owner else (None, None)
    if advance is not None and owner != "lbfgs":
        state = advance(advance(state, batch(0))[1], batch(1))[1]

    def step(state: Any, data: dict[str, Any]) -> tuple[Any, Any]:
        x, y, p, classes = data["x"], data["y"], data["p"], data["classes"]
        point = _shifted(params, data["step"])
        if short.startswith("ctc_"):
            return fn(*data["ctc"]), state
        special = {
            "value_and_grad_from_state": lambda: fn(lambda q: loss(q, x, y))(point, state=state),
            "microbatch": lambda: fn(lambda a: loss(point, a, a), 0, 2)(x),
            "micro_vmap": lambda: fn(lambda a: loss(point, a, a), microbatch_size=2)(x),
            "micro_grad": lambda: fn(lambda q, a: loss(q, a, a), microbatch_size=2)(point, x),
            "make_fenchel_young_loss": lambda: fn(jax.nn.logsumexp)(x, p),
            "make_perturbed_fun": lambda: fn(jnp.tanh, 4)(jax.random.key(0), x),
            "multi_normal": lambda: fn(x, y).log_prob(p),
            "matrix_inverse_pth_root": lambda: fn(data["spd"], 2),
            "nnls": lambda: fn(x, y[:, 0], 5),
            "safe_increment": lambda: fn(data["step"]),
        }
        if short in special:
            return special[short](), state
        by_class = short.endswith("integer_labels") or short.startswith(("multiclass_", "ntxent"))
        known: dict[str, Any] = {
            **dict.fromkeys(_under("", "logits predictions log_predictions scores x inputs"), x),
            **dict.fromkeys(_under("", "predictor_outputs embeddings anchors cost_matrix"), x),
            **dict.fromkeys(_under("", "tree grad per_elt_updates"), x),
            **dict.fromkeys(_under("", "a log_targets positives"), y),
            **dict.fromkeys(_under("", "targets negatives g_norm max_norm"), p),
            **dict.fromkeys(_under("", "params new_tensors"), point),
            **dict.fromkeys(_under("", "updates old_tensors"), params),
            **dict.fromkeys(_under("", "step_size l2_norm_clip global_l2_norm_clip min_norm"), 0.5),
            **dict.fromkeys(_under("", "min_rms scale max_squared_norm alpha upper b"), 0.5),
            **dict.fromkeys(_under("", "steps gradient_step"), data["step"]),
            **dict.fromkeys(_under("", "loss negative_log_likelihood"), loss),
            **{"labels": classes if by_class else p, "grads": [x], "matrix": data["spd"]},
            **{"lower": 0.0, "update_period": 2, "microbatch_size": 2, "per_elt_axis": 0},
            **{"state": state, "v": jnp.ravel(x)},
        }
        return _fill(fn, known), state

    return state, step


def row(optax: Any, name: str) -> tuple[Any, Step]:
    """The initial state of row `name`, and `step(state, batch) -> (result, state)`."""
    if name in SCHEDULES:
        schedule = build(optax, name)
        return None, lambda state, data: (schedule(data["step"]), state)
    return _optimizer(optax, name) if name in FACTORIES else _utility(optax, name)
