// Generated from the OpenAPI document by `./run types`. Do not edit.

export type paths = Record<string, never>;
export type webhooks = Record<string, never>;
export interface components {
    schemas: {
        /**
         * Receipt
         * @description `ledger_entry_id` and `balance` are null for postpaid usage. `status` is set in a batch.
         */
        Receipt: {
            billed: boolean;
            duplicate: boolean;
            usage_id: string;
            ledger_entry_id: string | null;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            charge: string;
            balance: string | null;
            estimated: boolean;
            tokens: components["schemas"]["TokenCounts"] | null;
            status?: number;
        };
        /** TokenCounts */
        TokenCounts: {
            input: number;
            cache_read: number;
            cache_write: number;
            output: number;
        };
        /**
         * EventConflict
         * @description A problem document that also carries the first receipt.
         */
        EventConflict: {
            billed: boolean;
            duplicate: boolean;
            usage_id: string;
            ledger_entry_id: string | null;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            charge: string;
            balance: string | null;
            estimated: boolean;
            tokens: components["schemas"]["TokenCounts"] | null;
            status?: number;
            type: string;
            title: string;
            code: string;
            detail: string;
            field: string;
        };
        /**
         * Problem
         * @description An RFC 9457 problem document. `code` is stable; `field` names the input at fault.
         */
        Problem: {
            type: string;
            title: string;
            status: number;
            code: string;
            detail: string;
            field?: string;
            billed?: boolean;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            required?: string;
            available?: string | null;
            unpaid?: boolean;
        };
        /**
         * HoldPlaced
         * @description `available` is null for a postpaid tenant.
         */
        HoldPlaced: {
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            held: string;
            available: string | null;
            expires_at: string;
            /** @default false */
            duplicate?: boolean;
        };
        /**
         * HoldTaken
         * @description Another attempt holds this id or has billed it. Do not call the provider.
         */
        HoldTaken: {
            duplicate: boolean;
            /** @enum {unknown} */
            state: "billed" | "held";
        };
        /** HoldReleased */
        HoldReleased: {
            released: boolean;
        };
        /** Listing[Tenant] */
        Listing_Tenant_: {
            data: components["schemas"]["Tenant"][];
            next: string | null;
        };
        /** Tenant */
        Tenant: {
            id: string;
            name: string;
            /** @enum {unknown} */
            billing: "postpaid" | "prepaid";
            timezone: string;
            email: string | null;
            suspended: boolean;
            stripe_customer: string | null;
            rate_card: string;
        };
        /** Listing[ListedPrice] */
        Listing_ListedPrice_: {
            data: components["schemas"]["ListedPrice"][];
            next: string | null;
        };
        /**
         * ListedPrice
         * @description `per_million` is for a short prompt on the standard tier, and is null with `same_as`.
         */
        ListedPrice: {
            id: number;
            provider: string;
            model: string;
            per_million: {
                [key: string]: string;
            } | null;
            currency: string;
            same_as: components["schemas"]["SameAs"] | null;
            effective_from: string;
            state: components["schemas"]["PriceState"];
        };
        /**
         * SameAs
         * @description The model whose price a deployment or alias has, now and after every change.
         */
        SameAs: {
            provider: string;
            model: string;
        };
        /**
         * PriceState
         * @enum {unknown}
         */
        PriceState: "in_force" | "past" | "scheduled" | "withdrawn";
        /** Listing[ListedMeter] */
        Listing_ListedMeter_: {
            data: components["schemas"]["ListedMeter"][];
            next: string | null;
        };
        /** ListedMeter */
        ListedMeter: {
            id: number;
            event_type: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            unit_price: string;
            effective_from: string;
            state: components["schemas"]["PriceState"];
        };
        /** Withdrawn */
        Withdrawn: {
            withdrawn: boolean;
        };
        /**
         * NewPrice
         * @description Give `per_million` or `same_as`.
         */
        NewPrice: {
            provider: string;
            model: string;
            /** @default null */
            per_million?: components["schemas"]["PerMillion"] | null;
            /** @default null */
            same_as?: components["schemas"]["SameAs"] | null;
            /**
             * @description The same rates on every tier and prompt.
             * @default false
             */
            flat?: boolean;
            /**
             * @description By default, now. Never in the past.
             * @default null
             */
            effective_from?: string | null;
        };
        /**
         * PerMillion
         * @description The provider's cost of a million. Give `input` and `output`, or the rate of a measure.
         *
         *     A missing rate keeps the catalogue's proportion to input, and a missing fee is the catalogue's.
         *     For a model that it does not list, a missing rate is that of the class that contains it.
         */
        PerMillion: {
            /** @default null */
            input?: string | null;
            /** @default null */
            output?: string | null;
            /** @default null */
            cache_read?: string | null;
            /** @default null */
            cache_write?: string | null;
            /** @default null */
            cache_write_1h?: string | null;
            /** @default null */
            cache_write_12h?: string | null;
            /** @default null */
            input_audio?: string | null;
            /** @default null */
            input_image?: string | null;
            /** @default null */
            input_video?: string | null;
            /** @default null */
            cache_audio_read?: string | null;
            /** @default null */
            cache_image_read?: string | null;
            /** @default null */
            output_audio?: string | null;
            /** @default null */
            output_image?: string | null;
            /** @default null */
            output_video?: string | null;
            /** @default null */
            output_reasoning?: string | null;
            /** @default null */
            output_citation?: string | null;
            /** @default null */
            web_searches?: string | null;
            /** @default null */
            file_searches?: string | null;
            /** @default null */
            code_executions?: string | null;
            /** @default null */
            requests?: string | null;
            /** @default null */
            audio_seconds?: string | null;
            /** @default null */
            characters?: string | null;
            /** @default null */
            pages?: string | null;
            /** @default null */
            rerank_searches?: string | null;
            /** @default null */
            text_messages?: string | null;
        };
        /** NewMeter */
        NewMeter: {
            event_type: string;
            /**
             * @description The sale price. No markup is added.
             * @example 12.50
             */
            unit_price: string;
            /**
             * @description By default, now. Never in the past.
             * @default null
             */
            effective_from?: string | null;
        };
        /** NewExchangeRate */
        NewExchangeRate: {
            /**
             * @description What one US dollar costs in your currency.
             * @example 12.50
             */
            per_usd: string;
            /**
             * @description By default, now. Never in the past.
             * @default null
             */
            effective_from?: string | null;
        };
        /**
         * Topup
         * @description `state` is `status` in finer detail. `checkout_url` is where it is paid.
         */
        Topup: {
            id: string;
            /** @enum {unknown} */
            status: "expired" | "failed" | "mismatch" | "open" | "paid" | "processing";
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
            payment_intent: string | null;
            checkout_url: string | null;
            receipt_url: string | null;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            refunded: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            disputed: string;
            automatic: boolean;
            created_at: string;
            purpose: components["schemas"]["Purpose"];
            state: components["schemas"]["TopupState"];
            correction_id: string | null;
        };
        /**
         * Purpose
         * @description Only the schema owner can start the last two.
         * @enum {unknown}
         */
        Purpose: "correction" | "opening" | "plan" | "purchase";
        /**
         * TopupState
         * @description What a top-up's `status` and its reversals come to, as a customer is told it.
         * @enum {unknown}
         */
        TopupState: "awaiting_payment" | "cancelled" | "charged_back" | "charging" | "disputed" | "expired" | "failed" | "invoiced" | "mismatch" | "not_started" | "paid" | "partly_refunded" | "preparing" | "processing" | "refunded" | "too_small" | "unconfirmed" | "void";
        /** PortalLink */
        PortalLink: {
            url: string;
            expires_at: string;
        };
        /** Budget */
        Budget: {
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
            period: string;
            user: string | null;
            set_by: string;
        };
        /** Listing[Budget] */
        Listing_Budget_: {
            data: components["schemas"]["Budget"][];
            next: string | null;
        };
        /**
         * MonthEnd
         * @description `total` covers every page. Once `ended` is true, the figures never change.
         */
        MonthEnd: {
            month: string;
            ended: boolean;
            total: components["schemas"]["MonthEndTotal"];
            data: components["schemas"]["MonthEndRow"][];
            next: string | null;
        };
        /** MonthEndTotal */
        MonthEndTotal: {
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            opening: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            paid: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            promotional: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            moved_in: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            corrections: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            usage: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            reversals: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing_paid: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing_promotional: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing_overdrawn: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            opening_unbilled: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            postpaid_usage: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            postpaid_corrections: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            invoiced: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            unbilled: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            opening_receivable: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            invoice_tax_and_revisions: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            collected: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            credited: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            written_off: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_to_30_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_31_to_60_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_61_to_90_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_over_90_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            topup_tax: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            plan_fees: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            stripe_took: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            stripe_returned: string;
        };
        /** MonthEndRow */
        MonthEndRow: {
            tenant: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            opening: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            paid: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            promotional: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            moved_in: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            corrections: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            usage: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            reversals: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing_paid: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing_promotional: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            closing_overdrawn: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            opening_unbilled: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            postpaid_usage: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            postpaid_corrections: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            invoiced: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            unbilled: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            opening_receivable: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            invoice_tax_and_revisions: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            collected: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            credited: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            written_off: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_to_30_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_31_to_60_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_61_to_90_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            receivable_over_90_days: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            topup_tax: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            plan_fees: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            stripe_took: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            stripe_returned: string;
        };
        /** Wallet */
        Wallet: {
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            balance: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            held: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            available: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            unpaid: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            unbilled: string;
            currency: string;
        };
        /** Listing[LedgerEntry] */
        Listing_LedgerEntry_: {
            data: components["schemas"]["LedgerEntry"][];
            next: string | null;
        };
        /** LedgerEntry */
        LedgerEntry: {
            id: string;
            seq: number;
            kind: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            balance_after: string;
            usage_id: string | null;
            topup_id: string | null;
            posted_at: string;
        };
        /** Listing[UsageRow] */
        Listing_UsageRow_: {
            data: components["schemas"]["UsageRow"][];
            next: string | null;
        };
        /** UsageRow */
        UsageRow: {
            id: string;
            event_id: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            charge: string;
            estimated: boolean;
            late: boolean;
            occurred_at: string;
            recorded_at: string;
            ledger_entry_id: string | null;
            invoice_id: string | null;
            invoiced_at: string | null;
            provider: string | null;
            model: string | null;
            tokens: components["schemas"]["TokenCounts"] | null;
            event_type: string | null;
            units: number | null;
            user: string | null;
            tags: string[];
            /** @description The name that reports use. */
            canonical_model: string | null;
            /** @description What was given back of the charge. */
            corrected: string | null;
            correction_id: string | null;
        };
        /** Listing[UsageGroup] */
        Listing_UsageGroup_: {
            data: components["schemas"]["UsageGroup"][];
            next: string | null;
        };
        /**
         * UsageGroup
         * @description By user, the key null gathers the usage that names none. By tag, an event counts under each
         *     of its tags. By model, the key is the canonical name.
         */
        UsageGroup: {
            key: string | null;
            count: number;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            charge: string;
        };
        /** Listing[Topup] */
        Listing_Topup_: {
            data: components["schemas"]["Topup"][];
            next: string | null;
        };
        /** Listing[Invoice] */
        Listing_Invoice_: {
            data: components["schemas"]["Invoice"][];
            next: string | null;
        };
        /**
         * Invoice
         * @description `state` is `status` in finer detail. `owed` is what is left to pay, with any tax.
         */
        Invoice: {
            id: string;
            period: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            total: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount_due: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            carried_in: string;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            carried_out: string;
            /** @enum {unknown} */
            status: "carried" | "failed" | "open" | "paid" | "uncollectible" | "void";
            state: components["schemas"]["InvoiceState"];
            overdue: boolean;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            owed: string;
            closed_at: string;
            due_at: string | null;
            url: string | null;
            lines: components["schemas"]["InvoiceLine"][];
        };
        /**
         * InvoiceState
         * @enum {unknown}
         */
        InvoiceState: "carried" | "charged_back" | "credited" | "deferred" | "disputed" | "needs_address" | "needs_email" | "open" | "overdue" | "paid" | "partly_refunded" | "payment_failed" | "refunded" | "sending" | "uncollectible" | "void";
        /**
         * InvoiceLine
         * @description A turn counts as one unit.
         */
        InvoiceLine: {
            period: string;
            adjustment: boolean;
            item: string;
            units: number;
            unit_price: string | null;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
            correction_id: string | null;
        };
        /** Listing[Correction] */
        Listing_Correction_: {
            data: components["schemas"]["Correction"][];
            next: string | null;
        };
        /**
         * Correction
         * @description Prepaid rows come back as a top-up. Postpaid rows come off the next invoice.
         */
        Correction: {
            id: string;
            reason: string;
            count: number;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
            topup_id: string | null;
            invoice_id: string | null;
            created_at: string;
        };
        /**
         * Turn
         * @description A completed call to a model. With neither `usage` nor `tokens`, it is estimated.
         */
        Turn: {
            /** @description The operator's id of the customer. */
            tenant: string;
            /** @description Your id for the work. It is charged at most once. */
            event_id: string;
            provider: string;
            model: string;
            /** @description The provider's or framework's own usage object, untouched. */
            usage?: Record<string, unknown> | null;
            /** @default null */
            tokens?: components["schemas"]["Tokens"] | null;
            /**
             * @description Billable calls that the usage does not count: web_search, file_search, code_interpreter.
             * @default null
             */
            tools?: {
                [key: string]: number;
            } | null;
            /**
             * @description From 400 days back to 5 minutes ahead.
             * @default null
             */
            occurred_at?: string | null;
            /**
             * @description One of standard, default, auto, scale, reserved, on_demand, standard_only, flex, priority, fast, ultrafast, batch.
             * @default null
             */
            service_tier?: string | null;
            /**
             * @description The end user, for reports and budgets.
             * @default null
             */
            user?: string | null;
            /** @default null */
            tags?: string[] | null;
            /**
             * @description Sizes an estimate's input.
             * @default null
             */
            prompt_bytes?: number | null;
            /**
             * @description Sizes its output.
             * @default null
             */
            completion_bytes?: number | null;
        };
        /**
         * Tokens
         * @description Disjoint token counts.
         */
        Tokens: {
            /** @default 0 */
            input?: number;
            /** @default 0 */
            cache_read?: number;
            /** @default 0 */
            cache_write?: number;
            /** @default 0 */
            output?: number;
        };
        /**
         * Batch[Turn]
         * @description Each item is answered as if it came alone, in order.
         */
        Batch_Turn_: {
            items: components["schemas"]["Turn"][];
        };
        /**
         * Event
         * @description Other metered work, such as pages or jobs.
         */
        Event: {
            /** @description The operator's id of the customer. */
            tenant: string;
            /** @description Your id for the work. It is charged at most once. */
            event_id: string;
            /** @description The name of a meter. */
            event_type: string;
            units: number;
            /**
             * @description From 400 days back to 5 minutes ahead.
             * @default null
             */
            occurred_at?: string | null;
            /**
             * @description The end user, for reports and budgets.
             * @default null
             */
            user?: string | null;
            /** @default null */
            tags?: string[] | null;
        };
        /**
         * Batch[Event]
         * @description Each item is answered as if it came alone, in order.
         */
        Batch_Event_: {
            items: components["schemas"]["Event"][];
        };
        /**
         * HoldRequest
         * @description Reserves the most that a call can cost, before the provider is called.
         */
        HoldRequest: {
            /** @description The operator's id of the customer. */
            tenant: string;
            /** @description Your id for the work. It is charged at most once. */
            event_id: string;
            provider: string;
            model: string;
            max_input_tokens: number;
            max_output_tokens: number;
            /** @default 900 */
            ttl_seconds?: number;
            /**
             * @description One of standard, default, auto, scale, reserved, on_demand, standard_only, flex, priority, fast, ultrafast, batch.
             * @default null
             */
            service_tier?: string | null;
            /**
             * @description The end user, for reports and budgets.
             * @default null
             */
            user?: string | null;
            /**
             * @description Repeating it replays the 201.
             * @default null
             */
            attempt?: string | null;
        };
        /**
         * Release
         * @description Gives up a hold whose call was never made, or was rejected.
         */
        Release: {
            /** @description The operator's id of the customer. */
            tenant: string;
            /** @description Your id for the work. It is charged at most once. */
            event_id: string;
            /**
             * @description Release only this attempt's hold.
             * @default null
             */
            attempt?: string | null;
        };
        /** NewTenant */
        NewTenant: {
            /** @description Your own id. */
            id: string;
            name: string;
            /**
             * @default prepaid
             * @enum {unknown}
             */
            billing?: "postpaid" | "prepaid";
            /**
             * @description An IANA name. It never changes.
             * @default UTC
             */
            timezone?: string;
            /**
             * @description Where invoices and alerts go.
             * @default null
             */
            email?: string | null;
            /** @default null */
            rate_card?: string | null;
            /** @default null */
            stripe_customer?: string | null;
        };
        /** TenantChange */
        TenantChange: {
            name?: string;
            /** @enum {unknown} */
            billing?: "postpaid" | "prepaid";
            email?: string | null;
            suspended?: boolean;
            /** @description A card that `turnledger pin` made, or `default`. */
            rate_card?: string;
            /** @description A customer of yours at Stripe. By default, one is made when needed. */
            stripe_customer?: string;
        };
        /**
         * NewTopup
         * @description With `invoice`, Stripe emails one. If the code covers it all, it is credited at once.
         */
        NewTopup: {
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
            /**
             * @default checkout
             * @enum {unknown}
             */
            method?: "checkout" | "invoice";
            /** @default null */
            promotion_code?: string | null;
            /** @default null */
            return_url?: string | null;
        };
        /** NewPortalLink */
        NewPortalLink: {
            /** @enum {unknown} */
            role: "owner" | "viewer";
        };
        /** NewBudget */
        NewBudget: {
            /** @enum {unknown} */
            period: "day" | "month";
            /**
             * @description One end user, or "*" for each.
             * @default null
             */
            user?: string | null;
            /**
             * @description A decimal string in whole currency units.
             * @example 12.50
             */
            amount: string;
        };
    };
    responses: never;
    parameters: never;
    requestBodies: never;
    headers: never;
    pathItems: never;
}
export type $defs = Record<string, never>;
export type operations = Record<string, never>;
