"""The largest things that opcheck takes on. docs/reference/limits.md lists them for users."""

from opcheck.core.errors import InputError

MAX_NODES = 500_000  # in bodies too, and after local functions are inlined
MAX_NESTING = 30  # of bodies and function calls together; protobuf itself stops near here
MAX_RANK = 64  # NumPy's own limit
MAX_GRAPH_BYTES = 2**30  # of a model file, less the weights that stay on disk
MAX_SINGLE_FILE = 2**31 - 2**20  # protobuf parses no message of 2 GiB
MAX_TEXT_BYTES = 256 * 2**20  # of a model in ONNX text
MAX_FOLDED_BYTES = 256 * 2**20  # of one tensor that folding makes
MAX_TABLE_LENGTH = 2**20  # of an axis for which a fix lists an index or a weight per element
MAX_INPUT_BYTES = 2**30  # of all the inputs of one run
MAX_SAMPLES = 100_000  # of the files under an --inputs folder
MAX_SAMPLE_TEXT_BYTES = 64 * 2**20  # of a .txt file of samples
MAX_TOKENS = 2048  # of one text; the rest is cut off
MAX_CLIP_SECONDS = 30  # of one sound file, likewise
MAX_GENERATIONS = 64  # of the samples, those from which a decoder writes a text
MAX_NEW_TOKENS = 48  # of a text that continues a prompt
MAX_ANSWER_TOKENS = 128  # of a text that a decoder writes after an encoder
MAX_GIVEN_SAMPLES = 10_000  # that a script hands over in memory, perhaps from an endless generator
MAX_GIVEN_SAMPLE_BYTES = 8 * 2**30  # of those together
MAX_RUN_TENSOR_BYTES = 8 * 2**30  # of one tensor that a run computes

# A constant up to this size is a parameter and is kept in memory. A larger one is a weight.
SMALL_BYTES = 4096


def too_many_nodes(subject: str) -> InputError:
    return InputError(
        f"{subject} has more than {MAX_NODES:,} nodes, which is opcheck's limit. "
        "Export repeated steps as a Loop, or check a part cut out with onnx.utils.extract_model."
    )


def too_deep(subject: str) -> InputError:
    return InputError(
        f"{subject} nested more than {MAX_NESTING} deep, which is opcheck's limit. "
        "Export the model with fewer levels."
    )
