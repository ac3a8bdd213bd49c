"""Prints the Grafana dashboard as JSON. After a change, run `make dashboard`."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as schema
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units

DATA_SOURCE = schema.DataSourceRef(type_val="prometheus", uid="${datasource}")
AGENT_SELECTOR = '{agent=~"$agent"}'
HEALTH_LEVELS = [("ok", "green"), ("warning", "orange"), ("failing", "red")]  # for 0, 1 and 2


# Aggregating over `instance` keeps a series continuous when an agent changes instance.
def build_gauge_query(name, by="agent"):
    return f"max by ({by}) (rhostream_{name}{AGENT_SELECTOR})"


def build_rate_query(name, by="agent"):
    return f"sum by ({by}) (rate(rhostream_{name}_total{AGENT_SELECTOR}[$__rate_interval]))"


def restrict_to_service(expression):
    return f"{expression} and on (job, instance) rhostream_build_info"


def build_commit_latency_query(quantile):
    buckets = "sum by (le) (rate(rhostream_commit_seconds_bucket[$__rate_interval]))"
    return f"histogram_quantile({quantile}, {buckets})"


def configure_panel(panel, title, unit, description, queries, instant=False):
    panel.title(title).unit(unit).description(description).datasource(DATA_SOURCE)
    for ref_id, (legend, expression) in zip("ABCD", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(ref_id).expr(expression).legend_format(legend)
        panel.with_target(query.instant() if instant else query.range())
    return panel


def build_time_series_panel(title, unit, description, queries, width=8, height=7):
    legend = common.VizLegendOptions().show_legend(True).placement(schema.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().span(width).height(height).line_width(2).span_nulls(30_000)
    panel.show_points(schema.VisibilityMode.NEVER).legend(
        legend.display_mode(schema.LegendDisplayMode.LIST)
    )
    panel.tooltip(common.VizTooltipOptions().mode(schema.TooltipDisplayMode.MULTI))
    return configure_panel(panel, title, unit, description, queries)


def build_stat_panel(title, description, queries, value_mappings=None, width=8, height=7):
    """Build a stat panel. `value_mappings` has the (text, color) of the values 0, 1, 2 ..."""
    panel = stat.Panel().span(width).height(height).graph_mode(schema.BigValueGraphMode.NONE)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.text_mode(
        schema.BigValueTextMode.VALUE_AND_NAME if value_mappings else schema.BigValueTextMode.NAME
    )
    if value_mappings:
        results = [
            models.ValueMappingResult(text=text, color=color) for text, color in value_mappings
        ]
        panel.mappings(
            [models.ValueMap(options={str(n): result for n, result in enumerate(results)})]
        )
    return configure_panel(panel, title, units.Number, description, queries, instant=True)


def set_dashed_lines(panel, ref_ids):
    for ref_id in ref_ids:
        line_style = models.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [4, 4]})
        panel.override_by_query(
            ref_id, [line_style, models.DynamicConfigValue("custom.lineWidth", 1)]
        )
    return panel


def build_overview_panels():
    rho_panel = build_time_series_panel(
        "Rho against reward earned",
        units.Number,
        "Rho is what the learner expects of its greedy policy, with its 95% interval where there "
        "is one. Earned includes exploration, so it lies a little lower. A wide gap means that "
        "sources do not follow the policy, or that rho has not settled.",
        {
            "{{agent}} rho": build_gauge_query("rho"),
            "{{agent}} earned": build_gauge_query("reward_rate"),
            "{{agent}} low": build_gauge_query("rho_low"),
            "{{agent}} high": build_gauge_query("rho_high"),
        },
        width=18,
        height=11,
    )
    set_dashed_lines(rho_panel, "CD")
    convergence_panel = build_stat_panel(
        "Can rho be believed?",
        "Settled once the interval is narrow or, without one, once rho has stopped moving.",
        {"{{agent}}": build_gauge_query("rho_settled")},
        value_mappings=[("not yet", "orange"), ("settled", "green")],
        width=6,
        height=11,
    )
    reward_panel = build_time_series_panel(
        "What each actor earns",
        units.Number,
        "The learner, and your own rule where it is the baseline, in the conditions of late.",
        {"{{agent}} {{actor}}": build_gauge_query("actor_reward_rate", by="agent, actor")},
        width=12,
    )
    actor_panel = build_stat_panel(
        "Who acts",
        "In the last step. A guarded agent draws lots for each stretch.",
        {"{{agent}}": build_gauge_query("learner_acting")},
        value_mappings=[("baseline", "blue"), ("learner", "green")],
        width=6,
    )
    mode_panel = build_stat_panel(
        "Mode",
        "Live, guarded, shadow or frozen.",
        {"{{agent}}: {{mode}}": build_gauge_query("mode", by="agent, mode")},
        width=6,
    )
    return [rho_panel, convergence_panel, reward_panel, actor_panel, mode_panel]


def build_health_issues_panel():
    issues = 'max by (agent, kind, remedy) (rhostream_trouble{agent=~"$agent|"})'
    level = build_gauge_query("health")
    # An issue's value is 1, which is multiplied by its agent's level. An issue without an agent
    # stays at 1, the warning level.
    query = f"({issues} * on (agent) group_left () {level}) or {issues} or on (agent) {level}"
    panel = build_stat_panel(
        "What is wrong, and what to do",
        "An agent that is well shows only its name, in green. Its troubles are orange, or red "
        "while it is failing. `rhostream status` has the details.",
        {"{{agent}} {{kind}} {{remedy}}": query},
        width=16,
        height=5,
    )
    steps = [
        models.Threshold(value=value or None, color=color)  # Grafana's base step has no value
        for value, (_, color) in enumerate(HEALTH_LEVELS)
    ]
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    return panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))


def build_health_panels():
    return [
        build_stat_panel(
            "Health",
            "The service's own judgement, as its page and the alerts have it.",
            {"{{agent}}": build_gauge_query("health")},
            value_mappings=HEALTH_LEVELS,
            height=5,
        ),
        build_health_issues_panel(),
    ]


def build_input_panels():
    return [
        build_stat_panel(
            "Inputs",
            "Of agents that are bound to topics. Nothing is learned while one cannot be used.",
            {"{{agent}} {{input}}": build_gauge_query("input_usable", by="agent, input")},
            value_mappings=[("stale or invalid", "red"), ("usable", "green")],
        ),
        build_time_series_panel(
            "Since an input was heard",
            units.Seconds,
            "It is stale once this passes its timeout.",
            {"{{agent}} {{input}}": build_gauge_query("input_age_seconds", by="agent, input")},
            width=6,
        ),
        build_time_series_panel(
            "Steps not learned",
            units.CountsPerSecond,
            "Ticks that had a bad input, or that were missed.",
            {"{{agent}}": build_rate_query("skipped_steps")},
            width=6,
        ),
        build_stat_panel(
            "The switch",
            "`rhostream learner NAME off` hands control back to your rule.",
            {"{{agent}}": build_gauge_query("handed_back")},
            value_mappings=[("on", "green"), ("handed back", "blue")],
            width=4,
        ),
    ]


def build_advantage_panels():
    advantage_panel = build_time_series_panel(
        "Advantage",
        units.Number,
        "What the learner earns above your rule, in rho's unit, with its 95% interval. In shadow "
        "mode it is only an estimate, and has no interval.",
        {
            "{{agent}}": build_gauge_query("advantage"),
            "{{agent}} low": build_gauge_query("advantage_low"),
            "{{agent}} high": build_gauge_query("advantage_high"),
        },
        width=6,
    )
    return [
        build_stat_panel(
            "Verdict",
            "Better than your rule or worse, once the interval leaves out zero.",
            {"{{agent}}: {{verdict}}": build_gauge_query("advantage_verdict", by="agent, verdict")},
            width=6,
        ),
        build_time_series_panel(
            "Saved so far",
            units.Number,
            "The total gained or lost against your rule, learning included.",
            {"{{agent}}": build_gauge_query("cumulative_advantage")},
            width=6,
        ),
        set_dashed_lines(advantage_panel, "BC"),
        build_time_series_panel(
            "The learner's share",
            units.PercentUnit,
            "Of the stretches. It rises with the evidence, and your rule always keeps some.",
            {"{{agent}}": build_gauge_query("learner_share_ratio")},
            width=6,
        ),
    ]


def build_learning_panels():
    counter = f"rhostream_changes_detected_total{AGENT_SELECTOR}"
    change_count = f"max by (agent) (increase({counter}[$__rate_interval]))"
    return [
        build_time_series_panel(
            "TD error",
            units.Number,
            "How much a step usually surprises the learner. It levels off at the task's own noise.",
            {"{{agent}}": build_gauge_query("td_error")},
        ),
        build_time_series_panel(
            "Exploration",
            units.PercentUnit,
            "The share of choices that explore.",
            {"{{agent}}": build_gauge_query("exploration_ratio")},
        ),
        build_time_series_panel(
            "Actions taken",
            units.PercentUnit,
            "Each action's share of about the last 10,000 transitions.",
            {"{{agent}} {{action}}": build_gauge_query("action_ratio", by="agent, action")},
        ),
        build_time_series_panel(
            "Coverage",
            units.PercentUnit,
            "The share of the visited states' actions that were tried at least 10 times.",
            {"{{agent}}": build_gauge_query("coverage_ratio")},
        ),
        build_time_series_panel(
            "Policy changes",
            units.CountsPerSecond,
            "States whose greedy action changed. It falls as the policy settles.",
            {"{{agent}}": build_rate_query("policy_changes")},
        ),
        build_time_series_panel(
            "Changes detected",
            units.Short,
            "The model-based learner noticed that the environment changed, and started over.",
            {"{{agent}}": change_count},
        ),
        build_time_series_panel(
            "Wild values set aside",
            units.Short,
            "Rewards, durations and readings that are not learned unless they recur.",
            {"{{agent}}": build_gauge_query("outliers")},
            width=12,
        ),
        build_time_series_panel(
            "History",
            units.Short,
            "Transitions that are kept, and can be learned again under other settings.",
            {"{{agent}}": build_gauge_query("history_transitions")},
            width=12,
        ),
    ]


def build_stream_panels():
    idle_seconds = f"time() - {build_gauge_query('last_transition_timestamp_seconds')}"
    rejection_rate = (
        'sum by (reason) (rate(rhostream_rejected_total{agent=~"$agent|"}[$__rate_interval]))'
    )
    return [
        build_time_series_panel(
            "Transitions",
            units.CountsPerSecond,
            "Stored and learned.",
            {"{{agent}}": build_rate_query("transitions")},
        ),
        build_time_series_panel(
            "Active sources",
            units.Short,
            "Heard from in the last 5 minutes, or within 2.5 times their usual gap.",
            {"{{agent}}": build_gauge_query("active_sources")},
        ),
        build_time_series_panel(
            "Since the last transition",
            units.Seconds,
            "It rises while the stream is stalled.",
            {"{{agent}}": idle_seconds},
        ),
        build_time_series_panel(
            "Refused messages",
            units.CountsPerSecond,
            "By reason. `rhostream status` shows the latest in full.",
            {"{{reason}}": rejection_rate},
        ),
        build_time_series_panel(
            "Missing, duplicate and unrewarded transitions",
            units.CountsPerSecond,
            "Missing ones were lost on the way. Duplicates are harmless resends. "
            "Unrewarded ones are actions whose reward did not come in time.",
            {
                f"{{{{agent}}}} {kind}": build_rate_query(kind)
                for kind in ("missing", "duplicates", "unrewarded")
            },
        ),
        build_time_series_panel(
            "Readings out of range",
            units.CountsPerSecond,
            "They went to the nearest bin. Widen the range if there are many.",
            {"{{agent}}": build_rate_query("out_of_range")},
        ),
    ]


def build_service_panels():
    cpu_usage = restrict_to_service("rate(process_cpu_seconds_total[$__rate_interval])")
    return [
        build_stat_panel(
            "Broker",
            "Whether each agent is connected and subscribed.",
            {"{{agent}}": build_gauge_query("broker_connected")},
            value_mappings=[("lost", "red"), ("connected", "green")],
            width=6,
        ),
        build_stat_panel(
            "Store",
            "While it fails, nothing is acknowledged.",
            {"{{agent}}": build_gauge_query("store_failing")},
            value_mappings=[("working", "green"), ("failing", "red")],
            width=6,
        ),
        build_time_series_panel(
            "Intake depth",
            units.Short,
            "Messages waiting to be checked.",
            {"{{agent}}": build_gauge_query("intake_messages")},
            width=6,
        ),
        build_time_series_panel(
            "Commit latency",
            units.Seconds,
            "Until a group of transitions is on disk.",
            {"median": build_commit_latency_query(0.5), "p99": build_commit_latency_query(0.99)},
            width=6,
        ),
        build_time_series_panel(
            "Store size",
            units.BytesIEC,
            "Snapshots keep it bounded.",
            {"{{instance}}": "rhostream_store_bytes"},
            width=6,
        ),
        build_time_series_panel(
            "CPU",
            units.PercentUnit,
            "Of one core, which is about all that an instance can use.",
            {"{{instance}}": cpu_usage},
            width=6,
        ),
        build_time_series_panel(
            "Memory",
            units.BytesIEC,
            "Resident.",
            {"{{instance}}": restrict_to_service("process_resident_memory_bytes")},
            width=6,
        ),
        build_stat_panel(
            "Version",
            "Of each instance.",
            {"{{instance}}: {{version}}": "rhostream_build_info"},
            width=6,
        ),
    ]


def build_dashboard_json():
    agent_variable = (
        dashboard.QueryVariable("agent")
        .label("Agent")
        .datasource(DATA_SOURCE)
        .query("label_values(rhostream_transitions_total, agent)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".+")
        .current(models.VariableOption(text="All", value="$__all"))
    )
    builder = dashboard.Dashboard("rhostream").uid("rhostream").refresh("5s").time("now-15m", "now")
    builder.tooltip(models.DashboardCursorSync.CROSSHAIR)
    builder.with_variable(
        dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    )
    builder.with_variable(agent_variable)
    rows = {
        None: build_overview_panels(),
        "Health": build_health_panels(),
        "Against your rule": build_advantage_panels(),
        "Inputs": build_input_panels(),
        "Learning": build_learning_panels(),
        "Stream": build_stream_panels(),
        "Service": build_service_panels(),
    }
    for title, panels in rows.items():
        if title:
            builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    model = builder.build()
    for panel_id, panel in enumerate(model.panels, 1):
        panel.id_val = panel_id
    return JSONEncoder(sort_keys=True, indent=1).encode(model)


if __name__ == "__main__":
    print(build_dashboard_json())
