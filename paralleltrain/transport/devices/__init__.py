"""The implementations of `DeviceCollective`."""
