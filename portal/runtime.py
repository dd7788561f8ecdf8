"""One process's connections: the three roles, the engine and Stripe."""

import hmac
from dataclasses import replace
from functools import cached_property, partial

from engine import upkeep
from engine.admin import schema
from engine.billing import Billing
from engine.core import deployment
from engine.core.database import Database
from engine.core.roles import role_name
from engine.errors import Misconfigured
from portal.accounts.keys import KeyCache
from portal.accounts.vault import Vault, deployment_secret
from portal.settings import Settings, url_variable
lazy from engine.stripe_api.account import StripeAccount, StripeSettings
lazy from sandbox.server import TRIAL_CODE, StandIn


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.portal = Database(settings.url("portal"))
        self.ingest = Database(settings.url("ingest"), 3)
        self.payments = Database(settings.url("payments"), 6)
        self.reports = Database(settings.replica_url) if settings.replica_url else self.portal
        self.billing = Billing(self.ingest)
        # For background work, which also collects unpaid turns.
        self.payments_billing = Billing(self.payments)
        self.keys = KeyCache(self.portal)
        self.vault = Vault(settings)
        self._stand_in: StandIn | None = None
        with self.portal.transaction(read_only=True) as tx:
            schema.check_current(tx)
            self.deployment = deployment.load(tx)
            self._stored_secret = deployment_secret(tx)

    @cached_property
    def _secret(self) -> str:
        """It is opened only when needed, so the commands that keep the books run without the key."""
        self.vault.key_of(self._stored_secret)
        return self.vault.decrypt(self._stored_secret)

    def check_secret_key(self) -> None:
        self.secret_for("a check")

    def secret_for(self, purpose: str) -> str:
        """The same on every node, and after a change of key."""
        return hmac.new(self._secret.encode(), purpose.encode(), "sha256").hexdigest()

    def check_roles(self) -> None:
        """The database enforces nothing against its owner, so the service must not be it."""
        for role, database in [
            ("portal", self.portal),
            ("ingest", self.ingest),
            ("payments", self.payments),
        ]:
            with database.transaction(read_only=True) as tx:
                [(name, mighty)] = tx.plain.tuples(
                    """SELECT rolname, rolsuper OR rolbypassrls OR pg_has_role(
                           (SELECT relowner FROM pg_class WHERE oid = 'wallets'::regclass), 'MEMBER')
                       FROM pg_roles WHERE rolname = current_user"""
                )
                expected = role_name(tx.plain.value("SELECT current_database()"), role)
            if mighty or name != expected:
                raise Misconfigured(
                    f"{url_variable(role)} must connect as {expected}, with no further rights"
                )

    @property
    def _webhook_secret(self) -> str:
        if self.deployment.sandbox and not self.settings.stripe_webhook_secret:
            # It guards nothing: whoever can reach a sandbox can pay with play money.
            return "whsec_sandbox"
        return self.settings.stripe_webhook_secret

    def start_stand_in(self, endpoint: str | None = None) -> StandIn:
        currency = self.deployment.currency.code
        self._stand_in = StandIn(self.payments.url, self._webhook_secret, currency, endpoint)
        self.settings = replace(self.settings, stand_in_url=self._stand_in.url)
        return self._stand_in

    def stripe_settings(self) -> StripeSettings:
        settings = self.settings
        key, codes = settings.stripe_key, settings.promotion_codes
        if self.deployment.sandbox:
            key, codes = "sk_test_sandbox", codes or (TRIAL_CODE,)
            if settings.stand_in_url is None:
                self.start_stand_in()
        url = self.settings.stand_in_url
        return StripeSettings(key, self._webhook_secret, url, settings.stripe_tax, codes)

    @cached_property
    def stripe_account(self) -> StripeAccount:
        collect = partial(upkeep.collect_unpaid_of, self.payments_billing)
        return StripeAccount(self.payments, self.deployment, self.stripe_settings(), collect)

    def close(self) -> None:
        if self._stand_in is not None:
            self._stand_in.stop()
        for database in (self.portal, self.ingest, self.payments, self.reports):
            database.close()
