"""The error for data that cannot be used."""


class DataError(ValueError):
    """A source cannot be read or trained on, and the message says why.

    It is this layer's counterpart of `longshard.dtensor.UserError`, because the layer imports no other.
    """
