import kgen_guard


class NeverNegative(kgen_guard.CustomGate):
    id = "SIGN"

    def check(self, inputs, outputs):
        if any((output < 0).any() for output in outputs.values()):
            return "an output is negative"
