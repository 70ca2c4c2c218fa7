"""A policy of your own: at most `rate` tasks a second, after a burst of `burst`."""

import dselect as ds


class TokenBucketPolicy(ds.PolicyBase):
    def __init__(self, resources=None, *, rate=100, burst=5, **options):
        self.rate, self.burst = rate, burst  # Set first, since the base calls initialize_impl.
        super().__init__(resources, **options)

    def initialize_impl(self):
        self.tokens, self.refilled = self.burst, self.now()

    def try_select_impl(self, request):
        now = self.now()
        self.tokens, self.refilled = min(self.burst, self.tokens + (now - self.refilled) * self.rate), now
        if self.tokens < 1:
            return None  # submit() sleeps, and asks again shortly.
        self.tokens -= 1
        return min(request.candidates, key=lambda candidate: candidate.in_flight)


if __name__ == "__main__":
    with TokenBucketPolicy(["a", "b"], rate=50) as policy:
        started = policy.now()
        times = [policy.submit_and_wait(lambda resource: policy.now() - started) for _ in range(10)]
    print("started at (ms):", [round(seconds * 1000) for seconds in times])
