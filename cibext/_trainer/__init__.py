"""The link to transformers' Trainer. It knows no particular term. Import it on demand, as transformers is slow to load.

A Trainer gets one `Link`, which stands in for a few of its methods and passes each call through a list of `Term`s:

    train()            Term.run           CIB loads its state, if the run resumes
      create_optimizer Term.on_optimizer
      resuming         Term.loading_*     CIB migrates a checkpoint of an earlier release
      training_step    Term.batch         each term learns of the batch, and afterwards checks that it took part
        compute_loss   Term.loss          each adds its share to whatever loss the Trainer computed
      save_model       Term.saving        CIB's own file is written
"""

from ._link import AddTo, Inputs, Link, Share, Term, link_of
from ._log import MeanLog
