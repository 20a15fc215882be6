# A dynamics model of the pendulum, from random actions. With data.paths=DATASET, from those.
env: Pendulum-v1
run: ForwardDynamics
stop: {env_steps: 60_000}
config:
  lr: {schedule: linear, start: 3e-3}
