"""The policies behind ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"``."""

from typing import Any

from gymnasium import spaces
from sb3_contrib.qrdqn import policies as qrdqn_policies
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn import policies as dqn_policies

from sb3_double_dueling import extractors
from sb3_double_dueling.extractors import MultiInputExtractor, SmallCNN, fits_nature_cnn
from sb3_double_dueling.networks import (
    BUILT_IN_CNNS,
    NetworkOptions,
    QNetwork,
    QuantileNetwork,
    SavedAlone,
    ValueNetwork,
)


def _extractor(cls: type, options: dict[str, Any]) -> dict[str, Any]:
    return {"features_extractor_class": cls, "features_extractor_kwargs": options}


class ValuePolicy(SavedAlone):
    """Takes the stock policy's arguments, and those of ``networks.NetworkOptions`` by keyword."""

    net_args: dict[str, Any]
    _stock_extractor: type | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.options = NetworkOptions.pop(kwargs)
        if "features_extractor_class" not in kwargs:
            kwargs = self._with_default_extractor(observation_space, kwargs)
        is_cnn = kwargs.get("features_extractor_class") in BUILT_IN_CNNS
        if is_cnn and not args and kwargs.get("net_arch") is None:
            kwargs["net_arch"] = []  # each ends in a dense layer
        super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs)
        nets = [net for net in self.children() if isinstance(net, ValueNetwork) and hasattr(net, "scaler")]
        for target in nets[1:]:
            target.scaler = nets[0].scaler  # both must work in the same units

    @staticmethod
    def takes_normalized_images(kwargs: dict[str, Any]) -> bool:
        """Whether these arguments make SB3 count any Box of three axes as an image."""
        options = kwargs.get("features_extractor_kwargs") or {}
        return options.get("normalized_image", not kwargs.get("normalize_images", True))

    def _with_default_extractor(self, space: spaces.Space, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Choose another CNN where the stock extractor would crash."""
        options = kwargs.get("features_extractor_kwargs") or {}
        stock, normalized = self._stock_extractor, self.takes_normalized_images(kwargs)
        if stock is NatureCNN and not fits_nature_cnn(space, normalized):
            options = {key: value for key, value in options.items() if key != "normalized_image"}
            cnn = extractors.NatureCNN if extractors.is_large_float_image(space) else SmallCNN
            return kwargs | _extractor(cnn, options)
        if stock is CombinedExtractor and isinstance(space, spaces.Dict):
            images = [part for part in space.values() if is_image_space(part, normalized_image=normalized)]
            if not all(fits_nature_cnn(image, normalized) for image in images):
                options = options | {"normalized_image": normalized}
                return kwargs | _extractor(MultiInputExtractor, options)
        return kwargs

    def _network_arguments(self) -> dict[str, Any]:
        return self._update_features_extractor(self.net_args) | vars(self.options)


class MlpPolicy(ValuePolicy, dqn_policies.DQNPolicy):
    """The policy of ``DoubleDuelingDQN`` for vectors."""

    def make_q_net(self) -> QNetwork:
        return QNetwork(**self._network_arguments()).to(self.device)


class CnnPolicy(MlpPolicy, dqn_policies.CnnPolicy):
    """The policy of ``DoubleDuelingDQN`` for images and grids of any size."""

    _stock_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy, dqn_policies.MultiInputPolicy):
    """The policy of ``DoubleDuelingDQN`` for Dict observations."""

    _stock_extractor = CombinedExtractor


class QuantileMlpPolicy(ValuePolicy, qrdqn_policies.QRDQNPolicy):
    """The policy of ``DoubleDuelingQRDQN`` for vectors."""

    def make_quantile_net(self) -> QuantileNetwork:
        return QuantileNetwork(**self._network_arguments()).to(self.device)


class QuantileCnnPolicy(QuantileMlpPolicy, qrdqn_policies.CnnPolicy):
    """The policy of ``DoubleDuelingQRDQN`` for images and grids of any size."""

    _stock_extractor = NatureCNN


class QuantileMultiInputPolicy(QuantileMlpPolicy, qrdqn_policies.MultiInputPolicy):
    """The policy of ``DoubleDuelingQRDQN`` for Dict observations."""

    _stock_extractor = CombinedExtractor


#: For each stock policy, ours that builds the same network when ``dueling`` is off.
COUNTERPARTS: dict[type[BasePolicy], type[ValuePolicy]] = {
    dqn_policies.DQNPolicy: MlpPolicy,
    dqn_policies.CnnPolicy: CnnPolicy,
    dqn_policies.MultiInputPolicy: MultiInputPolicy,
    qrdqn_policies.QRDQNPolicy: QuantileMlpPolicy,
    qrdqn_policies.CnnPolicy: QuantileCnnPolicy,
    qrdqn_policies.MultiInputPolicy: QuantileMultiInputPolicy,
}
_NETWORKS: list[type[BasePolicy]] = [ValueNetwork, dqn_policies.QNetwork, qrdqn_policies.QuantileNetwork]
_GREEDY = {BasePolicy.predict, *(owner._predict for owner in _NETWORKS + list(COUNTERPARTS))}


def is_greedy(policy: BasePolicy, net: ValueNetwork) -> bool:
    """Whether no override in the policy or its network chooses another action than the best."""
    methods = (policy.predict, policy._predict, getattr(net, "_predict", None))
    return _GREEDY.issuperset([getattr(method, "__func__", None) for method in methods])
