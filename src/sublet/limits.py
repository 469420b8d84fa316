"""The bounds on what users send. docs/limits.md lists them; each is refused quickly."""

from sublet_client import limits as shared

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# One gateway's connections
MAX_CONNECTIONS = 16_384
MAX_TENANT_REQUESTS = 4096
MAX_PIPELINED_REQUESTS = 32
MAX_HEAD_BYTES = 64 * KIB
MAX_HEAD_S = 20.0
MAX_IDLE_S = 75  # longer than clients and proxies keep a connection, so that they close it
MIN_BODY_BYTES_PER_S = 1 * KIB
MAX_BODY_PAUSE_S = 60.0  # how far a body or an upload may fall behind that
MAX_READ_PAUSE_S = 60.0  # how long a reply waits for a client that has stopped reading
MAX_BUFFERED_BYTES = 1 * GIB  # JSON bodies of open requests
MAX_TENANT_BUFFERED_BYTES = 256 * MIB
MAX_UNSENT_BYTES = 512 * MIB

# Calls
MAX_BODY_BYTES = shared.MAX_BODY_BYTES
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 1 << 19
MAX_JSON_DIGITS = 400  # of a number in a large body
MAX_JSON_NODES = 100_000  # arrays, objects and fields, which cost more to parse
MAX_MESSAGES = 2048
MAX_PROMPTS = 128
MAX_PROMPT_TOKENS = 1 << 20  # in all of a call's prompts, unless the context is longer
MAX_CHOICES = 128  # prompts times n
MAX_STOP_STRINGS = 16
MAX_STOP_CHARS = 256
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 1024, 32
MAX_TOP_LOGPROBS = 20
MAX_LOGPROB_ENTRIES = 1 << 18  # choices times tokens times alternatives: about 20 MB of JSON
MAX_SPELLED_BYTES = 8 * MIB  # of those tokens' texts; later ones are given by id
MIN_SLO_MS, MAX_SLO_MS = 1, 86_400_000  # any time in an SLO or a workflow
MAX_WORKFLOW_ID_CHARS = 256
MAX_ANSWER_BYTES = 32 * MIB  # the text of a call's choices, as JSON. One has an eighth at most
MAX_ECHO_BYTES = 32 * MIB  # the prompts as JSON, times n
MAX_RETURNED_PROMPT_TOKENS = 1 << 22  # a completion's prompts times n, with return_token_ids
MAX_DECODED_CHARS = 1 << 23  # of the tokens that one call turns into text or names
DEFAULT_CONTEXT_TOKENS = 32_768  # unless the model's is shorter or the operator says otherwise

# Tools and structured output
MAX_TOOLS = 512
MAX_ANSWER_CALLS = 256  # tool calls in one answer, sound or not
MAX_SCHEMA_BYTES = 1 * MIB  # a call's tools and response format together
MAX_CHOICE_OPTIONS = 10_000
SCHEMA_CPU_S = 2.0  # to compile a call's schemas
MASK_CPU_S = 10.0  # one round of a tenant's masks, with loading a vocabulary
GRAMMAR_MEMORY_BYTES = 2 * GIB
MAX_IDLE_MASK_PROCESSES = 16  # that one worker keeps between calls

# Embeddings and classifiers
MAX_EMBEDDING_INPUTS = 2048
MAX_EMBEDDING_TOKENS = 300_000  # in all the inputs of a call
MAX_EMBEDDING_CONTEXT_TOKENS = 8192
MAX_EMBEDDING_DIMENSIONS = 8192  # or labels
MAX_DEFAULT_PROMPTS, MAX_DEFAULT_PROMPT_CHARS = 512, 2048  # in a model's files
MAX_RUNNING_INPUTS = 128  # requests of one call that workers have at once
GRAPH_LOAD_S, GRAPH_RUN_S = 120.0, 10.0

# Stored responses
RESPONSE_RETENTION_S = 30 * 86_400
MAX_STORED_RESPONSES_BYTES = 256 * MIB  # of one tenant; past it the oldest are dropped

# Chat templates
MAX_TEMPLATE_BYTES = 256 * KIB
MAX_RENDERED_BYTES = 16 * MIB
TEMPLATE_FUEL = 200_000  # minijinja's steps, and 20 more for each byte of template and messages
TEMPLATE_FUEL_PER_PAIR = 24  # of messages, as some templates compare each with the later ones
TEMPLATE_CPU_S, TEMPLATE_CPU_S_PER_MIB = 0.05, 0.5
TEMPLATE_CPU_S_PER_PAIR = 1e-6
TEMPLATES_CPU_S = 10.0  # for all the texts of a call to a classifier or an embedding model
TEMPLATE_MEMORY_BYTES = 512 * MIB

# Tokenizers
MAX_TOKEN_BYTES = 4 * KIB
MAX_ADDED_TOKENS_BYTES = 8 * MIB
MAX_END_TOKENS = 256
TOKENIZER_CPU_S, TOKENIZER_CPU_S_PER_MIB = 0.5, 4.0
TOKENIZER_MEMORY_BYTES = 2 * GIB
TOKENIZER_BUILD_CPU_S = 60
TOKENIZER_BUILD_BYTES = 3 * GIB
MAX_LOADED_TOKENIZERS = 8  # by one gateway: of backbones, and as many of functions
MAX_PROMPT_PROCESSES = 64  # that one gateway keeps between calls

# Deploys
MAX_NAME_CHARS = shared.MAX_NAME_CHARS
MAX_UPLOAD_BYTES = 256 * GIB
MAX_UPLOAD_FILES = 1024
HUB_SILENCE_S = 30
HUB_STALL_S = 90
HUB_RETRY_AFTER_S = 300
MAX_CONFIG_BYTES = shared.MAX_CONFIG_BYTES
MAX_TOKENIZER_BYTES = 128 * MIB
MAX_VOCAB_SIZE = 1 << 20
MAX_LORA_RANK = 512
MAX_PATTERN_CHARS = 16 * KIB  # a module's name or a regular expression, in an adapter's config
MAX_PATTERNS = 8192  # in one list
MAX_PATTERN_S = 2.0  # processor time for the expressions of one key
MAX_CALIBRATION_BYTES = 64 * MIB
MAX_CALIBRATION_LINE_BYTES = 1 * MIB
MAX_LAYERS = 512
MAX_LAYER_WIDTH = 1 << 18
MAX_EXPERTS = 1 << 16  # in all layers together
MAX_HEAD_SIZE = 512
MAX_CONV_TAPS = 64
MAX_POSITIONS = 1 << 24
MAX_FIELD_BYTES = 1024  # a form field, an idempotency key or a credit's id
MAX_WAITING_BUILDS = 1024  # of one tenant
MAX_LABELS, MAX_LABEL_CHARS = 16, 256  # of a version
MAX_MANIFEST_BYTES = shared.MAX_MANIFEST_BYTES
DEFAULT_KEEP_ALIVE_S = 60.0
MAX_KEEP_ALIVE_S = 1_000_000_000
MAX_KL = 100  # the loosest limit that a compression may be given

# Files and batches
MAX_FILE_BYTES = 200 * MIB
MAX_FILE_NAME_CHARS = 255
MAX_FILES = 10_000  # of one tenant, and in one page of the list
MAX_TENANT_TRANSFERS = 4  # to or from S3 at once, on one gateway
TRANSFER_WAIT_S = 60.0
MAX_FILE_LIFETIME_S = 30 * 86_400
MAX_BATCH_LINES = 50_000
MAX_LINE_RESULT_BYTES = 24 * MIB  # its vectors or its echo, as a result is held whole
MAX_BATCH_ERRORS = 100
MAX_CUSTOM_ID_CHARS = 512
MAX_OPEN_BATCHES = 1000  # of one tenant
BATCH_OVERDRAFT_BYTES = 128 * MIB  # past quota and reserve, to list the unanswered lines
MAX_METADATA_PAIRS, MAX_METADATA_KEY_CHARS, MAX_METADATA_VALUE_CHARS = 16, 64, 512

# Uploads, builds and swapping stop before they take the last of the disk, which the ledger needs
DISK_RESERVE_BYTES = 1 * GIB
DISK_LEFT_PERCENT = 10  # of a tenant's own bytes and the room above the reserve, for the others
DISK_FLOOR_BYTES = 32 * MIB  # under it, calls and changes are refused
SNAPSHOT_RETENTION_S = 30 * 86_400  # of the database from before a migration

# Management
MAX_PAGE_ITEMS = shared.MAX_PAGE_ITEMS
MAX_TIMELINE_ROWS = 32_768  # of work, in the events that a worker keeps; the oldest are dropped
MAX_KEYS = 1000  # of one tenant
MAX_KEY_FUNCTIONS = 256
MAX_ROTATION_GRACE_S = 7 * 86_400
MAX_KEY_CACHE_S = 4.0  # the longest that a gateway goes by what it last read of a key
MAX_CHANGES_PER_MINUTE = 6000  # by one tenant, in each scope
MAX_TENANT_READS = 2  # its GET requests that one gateway works on at once
MAX_READ_S = 30.0  # of the database
AUDIT_RETENTION_DAYS = 400
FREE_RECORD_BYTES = 16 * MIB  # of a tenant's rows, which count against no quota
MAX_PRICE_RULES = 100_000  # in the price book
MAX_BALANCE_USD = 9_000_000
MAX_PRICE_USD = 1_000_000  # per million tokens
MAX_MULTIPLIER = 100  # of a tier

# The record of calls
CALL_RETENTION_DAYS = 30
MAX_RECORDED_CALLS = 1_000_000  # of one tenant, that were completed
MAX_RECORDED_ERRORS = 100_000  # of one tenant, with each other outcome
MAX_RECORDED_ERRORS_PER_MINUTE = 6000  # of one tenant on one gateway, with each of those
MAX_LOGGED_ERRORS_PER_MINUTE = 120  # likewise, as lines of the log
MAX_UNWRITTEN_CALLS = 50_000  # on one gateway, while the database is away
MAX_USER_CHARS = 256
MAX_KEPT_METADATA_BYTES = 2048
TAG_RETENTION_DAYS = 400  # of a charged call's user and metadata
MAX_METERED_FUNCTIONS, MAX_TENANT_METERED_FUNCTIONS = 1000, 100  # with metrics of their own
WEBHOOK_TIMEOUT_S = 10.0

# Traces for the simulator
MAX_TRACE_BYTES = 64 * MIB
MAX_TRACE_CALLS = 1_000_000
MAX_PLANNED_TYPES = 8
MAX_PLANNED_WORKERS = 256  # of each type

# A worker's queue, in which `flex` counts apart
MAX_QUEUED = 4096  # choices
MAX_QUEUED_PER_TENANT = 1024
MAX_QUEUED_BYTES = 1 * GIB  # of prompts and grammars
MAX_QUEUED_BYTES_PER_TENANT = 256 * MIB
MAX_DRAFT_TOKENS = 12  # of one request in one step
MAX_HISTORY_TOKENS = 32_768  # of an instance's answers, to draft from
MAX_WAIT_S = 300.0  # before any work on a request
MAX_FLEX_WAIT_S = 3600.0
