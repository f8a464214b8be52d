"""The fingerprints of the scripted models whose replies are excerpts of the gold recurrences.

Those kernels are tuned from release to release, while the scripts stay the same: the same bugs, and then none. So the
fingerprints stay those of the first release, and a stored run can still be resumed.
"""

FIXED_FINGERPRINTS = {
    "linear_attention_backward": {
        "scripted": "bc85dd1cbcfc6325a0ac701661b6e6259e042daa4831a3e9ffe53ad06bfe3354",
        "scripted:careful": "0a993342bb8f2c9ced3473b195b88c8b3bd908766001b6c6b9f4cadb8f2c15d3",
        "scripted:hasty": "b3bc50f81aa6db8301935f7a2d22ab938e69ee36fff7f27e8b773533af2d23a8",
        "scripted:erratic": "325241bd519fde9b1b3881348b248ca916daa0997a6cea6029ba81d25e2e42a3",
    },
    "ssd_backward": {
        "scripted": "00cb966f4efd2e69981f615b30b0e742dae75592be7e8502cfa9b0a0dba35c9f",
        "scripted:careful": "9d88bbfb8723a858db3a886bb47688aa6153f9441ce6722fac0a596ba6a709c7",
        "scripted:hasty": "e8adaea29b0ee40c39f3b18f3df56e86c16c004a6034bca2f60ff6d834bf7a8b",
        "scripted:erratic": "6ad840ab7c2e8956ec26ffef7ff44229f373d736f154516afbe3a1cc3f3d5ac2",
    },
    "gla_backward": {
        "scripted": "02265c78f8ec8d8c31191a1d119b57279f0c04423d5ae09beb16796a75dd46bc",
        "scripted:careful": "7c50159e338d6b7c23d9fb753675c3c63c46723d2b01d1b25c1c5cb5d61bb597",
        "scripted:hasty": "6b5415bd9b463c91aa2a0779d0fff8a91404317ff2ba713f33af32cba627693f",
        "scripted:erratic": "30ee4e181866ff42fdc7382579979036a3fa2a61a1aef09ab9446088f436dd64",
    },
    "kda_backward": {
        "scripted": "bcdd88f463a1d4c9ee938f00ed74e25d55350d10520917cb8338719f0a094fdc",
        "scripted:careful": "89db4ee0203ff75be86471463f8d73cdbdb0853c5679960a4e8d63b19129f144",
        "scripted:hasty": "eb57011157b29557771a2a544ed95ba4d023b5426f4611d417c71b9498fb0a4c",
        "scripted:erratic": "f51cc839c9caec722226b0031e58d06fe6b2e16da4e2729c4ab7af7ede86d8f3",
    },
    "gdn2_backward": {
        "scripted": "39c5ed1b104a0c73f3f8f4e0436e21cc98dd1e3cf254213b927339ebac69ca43",
        "scripted:careful": "961d4093b0255c4898e43e77215940133a11c0fdb9db43dcf3946cbd838b9545",
        "scripted:hasty": "af171fd00d329655db159a040e2940e290fe6e23a465db68bb340bac28c230e4",
        "scripted:erratic": "c9ab7d00715d005ecf1da13d2ab25f45ecd51e7a8cc41a200690a67b8985f65d",
    },
    "gdn_forward": {
        "scripted": "df15aada0848106d83d172f89685bc4c5e3625e076348cb48b10a95c84bf2e8f",
        "scripted:careful": "ae9d75141dc7ca80569a3996051031ad774f33d25ba66723db1ac8e4e60b3f55",
        "scripted:hasty": "f43e6c53ea8ae16bf127ba0b506c5f3563b7b52d3edae0730aa86ccfdf75b8d7",
        "scripted:erratic": "815dec3a811f017e56e6a9ebb6772e32fceb0388823cebf5679479e625d99ec4",
    },
}
