from deploy.image.psrpc_portable_cpu import portable_cpu

HASWELL = "flags : fpu sse4_2 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"


def test_processors_share_a_target_only_if_they_can_run_it():
    assert portable_cpu(HASWELL) == portable_cpu(f"{HASWELL} avx512f") == "x86-64-v3"
    assert portable_cpu(HASWELL.replace(" avx2", "")) == portable_cpu("") == "generic"
