"""Running an agent under each fault, and counting how it fails."""

from trueact.campaign._function import run
from trueact.campaign._summary import Campaign, FaultResult
from trueact.campaign._trial import Trial

__all__ = ["Campaign", "FaultResult", "Trial", "run"]
