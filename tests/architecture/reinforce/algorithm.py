from rollcast.algorithms.reinforce.description import DESCRIPTION

from rollcast.algorithms.base.algorithm import RollcastAlgorithm


class REINFORCE(RollcastAlgorithm):
    description = DESCRIPTION
