"""Where embedding tables live. Give a placement to `Builder.table_placement`."""

from paralleltrain.embeddings.on_disk import from_factory
from paralleltrain.embeddings.placements import HostDeviceMix, ParameterServer

__all__ = ["HostDeviceMix", "ParameterServer", "from_factory"]
