"""The default learner's tuned constants. Benchmarks replace them; they are not user settings."""

from msgspec import Struct


class ScheduleConfig(Struct, frozen=True):
    """When a new plan is made. An interval is the step count divided by its `*_divisor`."""

    min_interval_steps: int = 10
    max_interval_steps: int = 1000  # for a tabular plan, and for the first drift check
    tabular_divisor: int = 50
    large_model_edges: int = 5000  # above this, the interval is at least edges / `edges_per_step`
    edges_per_step: int = 20
    local_steps_per_pair: int = 10  # up to this, a single visit can change a pair's rank
    refit_divisor: int = 4
    early_refit_divisor: int = 20  # after drift, or when the estimate is read
    drift_check_divisor: int = 100
    min_drift_check_steps: int = 20
    max_drift_check_steps: int = 500
    max_reuse_growth: float = 1.02  # of the steps, within which one fit serves both plan types
    max_reuse_steps: int = 100


class ReplayBufferConfig(Struct, frozen=True):
    tabular_rows: int = 8192
    regression_rows: int = 32_768
    max_cells: int = 2**18  # rows x fields
    pinned_fraction: float = 0.5  # of the recent rows


class ModelSelectionConfig(Struct, frozen=True):
    min_fit_steps: int = 10  # where no field is a reading
    retry_growth: float = 1.6  # of the steps, before a rejected regression is tried again
    max_inherited_steps: int = 10_000  # counts without transitions are used for at most this long
    level_window_rows: int = 2000
    min_visits_per_bin: int = 4
    min_repeated_rows: int = 150
    max_stochastic_fraction: float = 0.1  # of the repeated pairs, in a deterministic system
    max_deterministic_pairs: int = 20_000
    max_index_terms: int = 12  # a lone field that needs more spline terms is a state index
    max_misfit: float = 0.02  # of a target's variance
    index_misfit_divisor: int = 10


class DriftConfig(Struct, frozen=True):
    """Change detection on the counts."""

    min_block_steps: int = 500
    max_block_steps: int = 2000
    block_divisor: int = 4  # a block has the steps since the last change, divided by this
    large_model_edges: int = 10_000
    window_steps: tuple[int, ...] = (0, 16_000, 256_000)  # longer ones detect subtler changes
    min_samples: int = 5  # of a pair, on each side of a comparison
    max_statistic: float = 16.0  # the most that one comparison adds to the sum
    sum_z: float = 6  # the sum's threshold: standard deviations, an offset, and its mean / divisor
    sum_offset: float = 24
    sum_mean_divisor: float = 20
    max_offset: float = 36  # added to the Bonferroni threshold of the largest statistic
    background_factor: float = 3  # a score must exceed this multiple of its moving average
    background_windows: int = 8  # the time constant of that average
    retained_samples: float = 2.0  # for each pair, after a change


class TabularModelConfig(Struct, frozen=True):
    prior_stochastic_pairs: float = 20  # pseudo-count in `TransitionGraph.stochastic_fraction`
    max_exogenous_levels: int = 32
    max_exogenous_edges: int = 20_000
    exogenous_z: float = 5
    max_pooled_samples: float = 200.0  # the weight of all other pairs' exogenous moves


class PolicyIterationConfig(Struct, frozen=True):
    max_dense_pairs: int = 500  # up to here a policy is evaluated exactly; above, by sweeps
    max_improvements: int = 60
    sweep_count: int = 40
    damping: float = 0.8  # undamped sweeps never converge on a periodic chain


class OptimismConfig(Struct, frozen=True):
    """Exploration on the counts. planning/tabular.py has the formula."""

    epsilon: float = 0.005
    prior_count: float = 0.3
    noise_scale: float = 0.5
    unseen_scale: float = 4
    target_scale: float = 0.4  # the target visits are this * (steps for each pair) ** the exponent
    target_exponent: float = 0.8
    max_visits_per_untried_action: int = 10  # of a state; later, that action is presumed masked
    baseline_timeout_steps: int = 10_000  # without a baseline action, before detours are planned
    updates_between_plans: bool = True


class TabularEvaluationConfig(Struct, frozen=True):
    prior_count: float = 0.01
    promising_prior_count: float = 0.5  # for pairs that lead to a better state than the average
    pessimism: float = 0.3  # standard errors subtracted from each pair's reward
    held_out_weight: float = 0.8
    min_fold_leak: float = 1e-3  # the weight of the other fold, where a fold has no sample
    fold_leak_exponent: int = 4
    max_undersampled_fraction: float = 0.02  # of the policy's steps, for an interval
    min_split_steps: int = 100


class SplineConfig(Struct, frozen=True):
    """Term selection. A threshold or penalty is a squared t-statistic."""

    max_knots: int = 48
    max_levels: int = 100  # an input with no more has a knot at each
    max_added_terms: int = 40
    max_degree: int = 3
    max_rejections: int = 6
    min_rows_per_line: int = 3  # to start from all linear terms at once
    line_threshold: float = 11.0
    knot_threshold: float = 16.0
    degree_penalty: float = 3.0
    action_penalty: float = -5.0  # a missed effect makes an action look free
    time_penalty: float = 30.0  # slow noise resembles a change
    irregular_term_weight: float = 0.6  # for a spike, or a term whose parent is not in the model
    prefers_main_effects: bool = True
    max_parent_actions: int = 12  # so few actions may each interact before they matter alone
    max_three_way_actions: int = 3
    block_rows: int = 32  # residuals within a block may be correlated
    long_block_rows: int = 128  # the same, for terms in the time
    obvious_fraction: float = 0.2  # of the residuals; more is never put down to slow noise
    max_leverage: float = 0.6
    min_support_rows: int = 10  # a term on fewer gets at least `low_support_variance`
    low_support_variance: float = 2.5  # times that of the residuals
    min_regime_rows: int = 100  # since a change
    regime_growth: float = 1.05  # between candidate change points


class FieldDynamicsConfig(Struct, frozen=True):
    """A field's move is the standard deviation of its regression target."""

    outlier_factor: float = 8  # times the `outlier_quantile` of the absolute residuals
    outlier_quantile: float = 0.9
    max_robust_fits: int = 3
    extrapolation_margin: float = 0.5  # of the target's range
    min_persistent_slope: float = 0.9
    min_resolution: float = 0.15  # of the move
    min_limit_arrivals: int = 3
    max_clock_noise: float = 0.05  # of a step
    min_action_effect: float = 0.7  # of the move; a larger effect makes a field controlled
    # The remaining ones compare the fits with and without the action.
    block_rows: int = 8
    min_error_reduction: float = 1e-3  # of the squared move
    small_reduction: float = 0.04  # of the squared error
    large_reduction: float = 0.5
    reduction_z: float = 2.5
    small_reduction_z: float = 5.0
    max_squared_autocorrelation: float = 0.01


class RegressionModelConfig(Struct, frozen=True):
    spline: SplineConfig = SplineConfig()
    field: FieldDynamicsConfig = FieldDynamicsConfig()
    min_leaf_rows: int = 12
    irrelevant_field_penalty: float = 15.0  # on a split's likelihood ratio
    leaf_bias_z: float = 4.0
    rare_reward_z: float = 3.0
    max_reward_shortfall: float = 10.0  # reward ranges below the lowest reward
    max_scenarios: int = 10
    max_lost_variance: float = 0.06  # by clustering residuals, in units of a field's resolution
    mask_draw_count: int = 8
    min_exogenous_steps: int = 150  # before exogenous fields are reported to the guard


class GridConfig(Struct, frozen=True):
    max_nodes: int = 60_000
    max_edges: float = 5e6
    edges_per_row: int = 2000
    expected_scenarios: int = 5
    spacing_quantile: float = 0.2  # half of this knot spacing is the model's resolution
    min_controlled_knots: int = 7
    max_knots: int = 81
    max_levels: int = 200
    min_rows_per_level: int = 20
    min_level_fraction: float = 0.85  # an axis with this share of its levels gets all
    exogenous_weight: float = 0.25  # of the knots of a controlled field
    knots_beside_clock: float = 2.5  # that each other axis needs, for a clock to get every tick
    # Knots beyond the observed range: (fraction of the range, knots that the axis needs). A policy
    # that stays at one end would mistake a wide gap there for a wall, so that end gets more.
    sparse_end_margins: tuple[tuple[float, int], ...] = ((1.0, 5), (0.3, 14), (0.1, 30))
    dense_end_margins: tuple[tuple[float, int], ...] = ((1.0, 5), (0.3, 12), (0.1, 14), (0.04, 18))
    damping: float = 0.9  # undamped sweeps never converge on a periodic chain
    sweep_count: int = 20
    min_improvements: int = 12
    max_improvements: int = 150
    max_work: float = 4e8  # matrix entries read, beyond `min_improvements`
    tolerance: float = 1e-3  # of the mean gap between actions
    tie_break: float = 1e-6  # of the rewards' standard deviation
    novelty_steps: int = 30  # after these, the bonus falls below that standard deviation
    novelty_bandwidth: float = 1 / 16  # of an axis


class LspiConfig(Struct, frozen=True):
    max_cells: float = 6e7  # states x actions x scenarios x terms
    max_states: int = 4000
    max_states_per_row: int = 4
    improvement_count: int = 12
    max_discount: float = 0.985  # approximation errors accumulate over the horizon
    reward_window_steps: int = 32
    reward_focus: float = 5  # log odds of sampling a state with the best, to the worst, rewards
    max_labels: int = 12  # of one field
    knot_count: int = 7
    max_ramps: int = 200
    max_paired_inputs: int = 16


class ApproximatePlanningConfig(Struct, frozen=True):
    grid: GridConfig = GridConfig()
    lspi: LspiConfig = LspiConfig()
    rate_discount: float = 0.999  # keeps a region that the model cannot leave from dominating
    extrapolation_penalty: float = 5.0  # reward standard deviations, at one range beyond the data
    # Exploring may cost this share of the uniform policy's regret: initial / n + lasting / sqrt(n).
    initial_regret: float = 30
    lasting_regret: float = 0.3


class ResidualDriftConfig(Struct, frozen=True):
    """Drift in a regression plan's TD errors, which triggers an early refit."""

    calibration_rows: tuple[int, ...] = (1000, 8000)
    z: float = 5.0
    quantile: float = 0.9
    min_variance_fraction: float = 0.25  # of the variance of a block's mean


class EvaluationConfig(Struct, frozen=True):
    block_steps: int = 32
    fold_count: int = 4
    min_rows: int = 400
    min_episodes: int = 10
    max_validation_rows: int = 16_000
    max_variance_ratio: float = 2.0  # of a block's summed errors, to its single errors
    significance: float = 1e-3
    negligible_error_divisor: int = 4  # of the gap that the interval allows to be wrong
    min_action_variance: float = 0.02  # the share that remains within similar states
    min_gap_variance: float = 0.2
    max_gap_autocorrelation: float = 0.2
    autocorrelation_z: float = 3
    max_lag_steps: int = 3
    max_unsupported_fraction: float = 0.25
    near_greedy_regret: float = 0.1  # of the uniform policy's
    batch_count: int = 20
    validated_gap_error: float = 0.4  # the share of the gaps that the interval allows to be wrong
    untested_gap_error: float = 0.75
    calibrates_gaps: bool = True
    calibration_quantile: float = 0.8  # the first blocks' gaps would outweigh all others
    window_fractions: tuple[float, ...] = (1, 7 / 8, 3 / 4, 1 / 2, 1 / 4)
    half_noise_factor: float = 1.6  # by which the later half may understate the noise
    converged_width: float = 0.05  # of rho, to either side
    noise_scale_divisor: float = 20  # near rho = 0, the TD error over this takes rho's role
    season_count: int = 6
    parts_per_season: int = 8
    max_seasonal_variance: float = 0.03  # of an exogenous field's
    seasonal_f_ratio: float = 5.0  # above this, a tenth of that variance counts too


class ModelBasedConfig(Struct, frozen=True):
    min_horizon_steps: int = 200  # over which an episode's rewards are discounted
    schedule: ScheduleConfig = ScheduleConfig()
    replay_buffer: ReplayBufferConfig = ReplayBufferConfig()
    selection: ModelSelectionConfig = ModelSelectionConfig()
    drift: DriftConfig = DriftConfig()
    tabular_model: TabularModelConfig = TabularModelConfig()
    policy_iteration: PolicyIterationConfig = PolicyIterationConfig()
    optimism: OptimismConfig = OptimismConfig()
    tabular_evaluation: TabularEvaluationConfig = TabularEvaluationConfig()
    regression: RegressionModelConfig = RegressionModelConfig()
    planning: ApproximatePlanningConfig = ApproximatePlanningConfig()
    residual_drift: ResidualDriftConfig = ResidualDriftConfig()
    evaluation: EvaluationConfig = EvaluationConfig()


DEFAULT_CONFIG = ModelBasedConfig()
