"""What the settings pages share."""

from flask import Blueprint

from portal.web.access import for_staff

blueprint = Blueprint("admin", __name__, url_prefix="/staff")
operator = for_staff("operator")
