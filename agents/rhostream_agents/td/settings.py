"""The settings of the temporal-difference learners. None selects a problem-dependent default."""

from typing import Annotated

from rhostream_agents.schedules import Decay, Power, Rate
from rhostream_agents.settings import Flag, SettingError, Settings, Share, constrain_number

InitialValue = Annotated[float, constrain_number(-1e15, 1e15)]
MAX_TEMPERATURE = 1e15
Temperature = Annotated[float, constrain_number(0, MAX_TEMPERATURE)] | Decay | Power | None
Eta = Annotated[float, constrain_number(0)] | None


class StepSettings(Settings, frozen=True):
    step_size: Rate = None
    initial_value: InitialValue | None = None

    @property
    def is_textbook(self) -> bool:
        """Whether the published rule applies, without scaling or corrections."""
        return self.initial_value is not None and isinstance(self.step_size, float)


class RhoSettings(StepSettings, frozen=True):
    rho_step_size: Rate = None
    averaging: Flag | None = None


class RLearningSettings(RhoSettings, frozen=True):
    epsilon: Rate = None
    temperature: Temperature = None


class DifferentialQSettings(RLearningSettings, frozen=True):
    eta: Eta = None


class QLearningSettings(StepSettings, frozen=True):
    epsilon: Rate = None
    temperature: Temperature = None
    discount: Share = 0.99


class PredictionSettings(RhoSettings, frozen=True):
    eta: Eta = None
    discount: Share | None = None
    trace_decay: Share | None = None

    def __post_init__(self) -> None:
        for key in ("rho_step_size", "eta", "averaging"):
            if self.discount is not None and getattr(self, key) is not None:
                raise SettingError(f"{key}: is not a setting of a learner with a discount")


class SarsaSettings(PredictionSettings, frozen=True):
    epsilon: Rate = None
    temperature: Temperature = None
