"""The documented limits. Each is far above realistic use."""

MAX_PACKET_BYTES = 2_000_000  # Mosquitto 2.1's default limit on an MQTT packet
MAX_PORTABLE_PACKET_BYTES = 128_000  # AWS IoT's limit, the lowest among common brokers
PACKET_OVERHEAD_BYTES = 4000  # reserved for a packet's topic and headers

MAX_BATCH_BYTES = 4 * 2**20  # the payload of a batch
MAX_MESSAGE_BYTES = 256 * 2**10  # the payload of any other message
MAX_BATCH_ROWS = 65_536
MAX_TABLE_CELLS = 4_000_000  # states (or tiles) times actions
MAX_STATES = 1_000_000
MAX_DIVISIONS = 4_000_000  # bins and tiles, summed over all fields
MAX_ACTIONS = 1_000
MAX_FIELDS = 64
DEFAULT_MAX_SOURCES = 100_000  # per agent: the setting `max_sources`
DEFAULT_MAX_HISTORY_ROWS = 1_000_000  # per agent: the setting `history`
MAX_HISTORY_READERS = 64  # concurrent HTTP readers; each has a temporary copy on disk
MAX_LINE_CHARACTERS = 2**24  # applies to imported logs
MAX_JSON_LINE_CHARACTERS = 2**28  # a JSON log may be a single line
MAX_NAME_LENGTH = 128  # applies to source names, run names and ids
# These bounds keep sums of rewards and of their squares finite indefinitely.
MAX_ABS_REWARD = 1e15
MAX_ABS_READING = 1e30  # for a field without a declared range
MAX_SAFE_INTEGER = 2**53  # a float64 represents every integer up to this magnitude
DURATION_RANGE = (1e-9, 1e9)
MAX_SEQ = 2**62
MAX_SEQ_GAP = 10**12  # between consecutive seqs; a Unix time in milliseconds exceeds it
MAX_COUNT = 2**63 - 1  # totals saturate here, to fit in an int64
LEASE_SECONDS = 3600
