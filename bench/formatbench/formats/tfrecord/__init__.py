"""Real TFRecord files of `Example`s, one for each sample."""

from formatbench.formats.tfrecord.adapter import TFRecord

__all__ = ["TFRecord"]
