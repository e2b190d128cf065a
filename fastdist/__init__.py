from fastdist._comm import CollectiveError, Communicator, world
from fastdist._ops.batch_norm import *
from fastdist._ops.partition import ShardedSampler, batch_sizes_for_worker
from fastdist._ops.statistics import moments
from fastdist._threads import get_num_threads, set_num_threads
