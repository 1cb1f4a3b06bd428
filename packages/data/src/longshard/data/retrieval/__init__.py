"""Generated text about retrieval: probes that test it, and lookups that teach it to indexers."""

from .facts import Kind, Task
from .lookups import WithLookups
from .probes import DEPTHS, Probe, Question, RetrievalProbes

__all__ = ["DEPTHS", "Kind", "Probe", "Question", "RetrievalProbes", "Task", "WithLookups"]
