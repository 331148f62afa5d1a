"""The settings that hold for every session that a process makes from then on."""

import operator
from dataclasses import dataclass


@dataclass
class _Settings:
    seed: int | None = None
    threads: int = 0  # for sessions that do not use threads of their own; 0 is every core


settings = _Settings()


def set_seed(seed: int, /) -> None:
    """Make the random operators that have no seed of their own give the same series in every later session."""
    settings.seed = operator.index(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Cap the threads of the later sessions whose options turn `use_per_session_threads` off."""
    settings.threads = operator.index(intra_op_num_threads)
