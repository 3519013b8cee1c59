env: reinforge.presets.plant:Site
baseline: {rule: "reinforge.presets.plant:rule"}
teacher: reinforge.presets.plant:rule
constraints: {overload: 1.5}
steps: 500_000
