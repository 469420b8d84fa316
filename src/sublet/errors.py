"""Every failure that a user is told about. Anything else that is raised is a bug.

The client defines those that have a status of their own, as it raises them again.
"""

from sublet_client.errors import Conflict as Conflict
from sublet_client.errors import Forbidden as Forbidden
from sublet_client.errors import InsufficientQuota as InsufficientQuota
from sublet_client.errors import InvalidInput as InvalidInput
from sublet_client.errors import NotFound as NotFound
from sublet_client.errors import Overloaded as Overloaded
from sublet_client.errors import SubletError as SubletError
from sublet_client.errors import TooLarge as TooLarge
from sublet_client.errors import Unauthorized as Unauthorized
from sublet_client.errors import Unavailable as Unavailable


class CreditHeld(Overloaded):
    """The balance would do, but running calls hold too much of it. So a retry can help."""

    type, code = InsufficientQuota.type, InsufficientQuota.code


class DamagedArtifact(SubletError):
    code = "damaged_artifact"
