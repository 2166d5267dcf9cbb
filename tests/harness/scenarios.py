"""The engines and the traffic on which the laws of the stream are checked."""

from tests.harness.connectors import OFFLOAD_CONNECTORS, connector, scripted
from tests.harness.groups import chunked, full, hisparse, mamba, sharded, sliding
from tests.harness.producer import vllm_is_before

ALWAYS = {"NEW", "REUSED", "REMOVED"}
LOADS = {"PROMOTED/LOADED", "abort during a load"}
GROWS = {"PROMOTED/IN_PLACE"}
OFFLOADS = {"PROMOTED/LOADED", "connector event"}
PREEMPTS = {"hit after preemption"}


def scenario(groups, sees=frozenset(), *, keyed=False, resumable=True, **engine):
    """`sees` is what the traffic must have caused, so that no scenario passes by being idle."""
    loads = "ScriptedConnector" in str(engine.get("connector"))
    engine = {"blocks": 32, "seqs": 4, "max_len": 128, **engine}
    return groups, ALWAYS | sees, dict(loads=loads, keyed=keyed, resumable=resumable), engine


def hybrid():
    return [full(8), mamba(8)]


def checkpointed(**params):
    """A hybrid whose Mamba kernel writes a checkpoint in the middle of a prefill chunk."""
    params.update(num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=2)
    return [full(8), mamba(8, **params)]


HISPARSE_WITH_LOADS = connector(
    "MultiConnector", connectors=[connector("HiSparseConnector"), scripted()]
)

SCENARIOS = {
    "full": scenario([full(4)], PREEMPTS | {"CLEARED", "resumed"}, blocks=24),
    "full, async": scenario([full(4)], PREEMPTS, blocks=24, async_scheduling=True),
    "full, chunked prefill": scenario([full(4)], budget=9, blocks=24),
    "extra keys": scenario([full(4)], keyed=True),
    "extra keys, lookahead": scenario([full(4)], keyed=True, draft_tokens=2, resumable=False),
    "extra keys, partial": scenario(hybrid(), GROWS, keyed=True, hash_size=2),
    **{
        algorithm: scenario([full(4)], keyed=True, hash_algorithm=algorithm)
        for algorithm in ("sha256_cbor", "xxhash", "xxhash_cbor")
    },
    "sliding alone": scenario([sliding(4, 8)], blocks=20),
    "sliding": scenario([full(4), sliding(4, 8)], blocks=40),
    "sliding, every block kept": scenario([full(4), sliding(4, 6)], retention=None, blocks=40),
    "sliding, retention interval": scenario([full(4), sliding(4, 4)], retention=12, blocks=40),
    "chunked-local": scenario([full(4), chunked(4, 12)], blocks=40, budget=16),
    "mixed block sizes": scenario([full(4), sliding(8, 16), full(8)], blocks=48),
    "mamba": scenario([full(4), mamba(4)], PREEMPTS),
    "mamba, async": scenario([full(4), mamba(4)], async_scheduling=True, budget=16),
    "mamba, mixed block sizes": scenario([full(4), mamba(8)], retention=None),
    "mamba, prefill checkpoints": scenario(checkpointed(), hash_size=2),
    "match unit": scenario(hybrid(), GROWS, hash_size=2, blocks=24),
    "match unit, async": scenario(hybrid(), GROWS, hash_size=2, async_scheduling=True),
    "match unit, shared prefixes": scenario(hybrid(), GROWS, hash_size=2, shared_checkpoints=True),
    "decode context parallel": scenario([sharded(4)], dcp=2, blocks=16),
    "decode context parallel, mamba": scenario([sharded(4), mamba(4)], dcp=2),
    "speculative": scenario([full(4)], draft_tokens=3, blocks=24, resumable=False),
    "speculative, async, sliding": scenario(
        [full(4), sliding(4, 8)], draft_tokens=2, async_scheduling=True, blocks=48, resumable=False
    ),
    "loads": scenario([full(4)], LOADS | PREEMPTS, connector=scripted(), blocks=24),
    "loads, async": scenario([full(4)], LOADS, connector=scripted(), async_scheduling=True),
    "loads that fail requests": scenario([full(4)], LOADS, connector=scripted(policy="fail")),
    "loads, sliding": scenario([full(4), sliding(4, 8)], LOADS, connector=scripted(), blocks=48),
    "loads, match unit": scenario(hybrid(), LOADS | GROWS, connector=scripted(), hash_size=2),
    "loads, divergent hits": scenario(
        [full(4), mamba(4)], LOADS, connector=scripted(divergent=True)
    ),
    "hisparse": scenario(
        hisparse(4),
        {"CLEARED"},
        connector=connector("HiSparseConnector"),
        host_blocks=40,
        blocks=48,
    ),
    "hisparse, loads": scenario(
        hisparse(4), LOADS, connector=HISPARSE_WITH_LOADS, host_blocks=40, blocks=48
    ),
    **{
        name: scenario([full(4)], OFFLOADS, connector=offload, blocks=20)
        for name, offload in OFFLOAD_CONNECTORS.items()
    },
}
if vllm_is_before("0.36"):
    SCENARIOS["mamba, retention interval"] = scenario([full(4), mamba(4)], retention=8, budget=12)
else:
    SCENARIOS |= {
        "mamba, every checkpoint kept": scenario(
            checkpointed(), GROWS, hash_size=2, retention=None, budget=13, blocks=48
        ),
        "mamba, prefill checkpoints, async": scenario(
            checkpointed(), GROWS, hash_size=2, async_scheduling=True, budget=16
        ),
        "mamba, aligned chunks": scenario(checkpointed(prefill_chunk_alignment=4), budget=20),
        "mamba, aligned chunks, partial": scenario(
            checkpointed(prefill_chunk_alignment=2), hash_size=2, budget=20
        ),
        "sliding, no hits within a step": scenario(
            [full(4), sliding(4, 8, same_step_hits=False)], blocks=40
        ),
    }
# See test_stock_vllm_crashes_on_a_mamba_load_into_a_full_pool. A seed ends where both twins do.
MAY_OVERDRAW = {"loads, match unit", "loads, divergent hits"} if vllm_is_before("0.36") else set()
