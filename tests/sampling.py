"""Which cases `make test` runs, to stay within minutes on two cores.

The sample turns with the commit, so every case has its turn. `make test-all` runs them all.
"""

import collections
import datetime
import math
import random
import subprocess

# Of each of these tests, one case in so many is run.
ONE_IN = {
    "test_a_share_of_the_table": 96,
    "test_a_random_script_is_compiled_and_follows_torch": 8,
    "test_a_scheduler_may_step_inside": 4,
    "test_an_edit_between_calls_takes_effect": 3,
    "test_a_plain_update_is_compiled": 2,
    "test_it_steps_aside_with_one_message_that_names_the_line": 2,
    "test_mixed_types_are_promoted_as_in_torch": 8,
    "test_switches_combine_and_resume": 3,
    "test_the_compiled_loop_is_pythons_bit_for_bit_and_resumes": 6,
    "test_no_python_runs_between_two_lines": 2,
    "test_gradients_and_parameters_match_autograd": 2,
    "test_values_and_gradients_match_autograd": 2,
    "test_a_run_stopped_again_and_again_is_the_same_run": 3,
    "test_every_shipped_config_trains_and_evaluates": 5,
    "test_every_algorithm_agrees_with_predict": 4,
    "test_every_algorithm_gives_predicts_commands_in_c": 9,
    "test_the_whole_policy_is_in_c": 4,
    "test_every_algorithm_resumes_bit_for_bit_with_limits": 4,
    "test_the_bound_holds_in_warm_up_exploration_evaluation_and_predict": 3,
    "test_discrete_actions_get_the_best_return_within_a_limit": 3,
    "test_a_run_plays_exports_and_logs_them": 3,
    "test_choices": 2,
    "test_bfloat16_learns_the_true_values": 2,
    "test_each_pair_of_a_layer_is_in_its_place": 3,
    "test_each_pair_of_a_convolution_is_in_its_place": 3,
    "test_python_examples_run": 2,
    "test_an_algorithm_from_a_paper_learns_compiled": 2,
    "test_a_higher_gain_is_proven_only_by_logs_that_try_other_actions": 2,
    "test_a_run_resumes_bit_for_bit_but_only_once_fmus_are_trusted": 2,
    "test_memory_and_masks_are_inputs": 2,
    "test_each_part_of_an_observation_is_an_input": 2,
    "test_a_space_trains_resumes_and_predicts": 3,
    "test_evaluation_leaves_the_figures_alone_and_they_are_saved": 4,
    "test_the_same_seed_gives_the_same_run": 3,
    "test_an_algorithm_from_outside_gets_the_commands_and_exact_resume": 3,
    "test_an_algorithm_from_outside_runs_as_a_script": 4,
    "test_an_example_with_its_own_optimizers_learns_compiled": 3,
    "test_values_are_the_true_ones": 2,
    "test_units_make_no_difference": 3,
    "test_it_goes_on_torch_and_names_the_line": 2,
    "test_a_study_goes_on_after_its_driver_is_stopped": 2,
    "test_a_killed_run_resumes_bit_for_bit": 4,
    "test_a_signal_saves_and_sets_the_exit_status": 2,
    "test_a_run_never_takes_a_masked_action": 2,
    "test_saving_and_loading_again_and_again_changes_nothing": 2,
    "test_two_calls_of_learn_are_one_longer_call": 2,
    "test_predict_and_a_loaded_file_give_the_commands_that_were_scored": 2,
    "test_onnx_gives_the_commands_that_were_scored": 23,
    "test_every_algorithm_resumes_bit_for_bit_in_the_middle_of_a_hold": 4,
    "test_a_run_that_stops_in_or_after_its_warm_up_resumes_bit_for_bit": 3,
    "test_a_plain_algorithm_learns_in_any_units": 2,
    "test_it_is_compiled_and_learns_what_torch_does": 2,
    "test_an_actor_finds_an_optimum_inside_uneven_bounds": 2,
    "test_a_change_from_outside_takes_effect_at_once": 2,
    "test_it_takes_any_spaces_and_resumes_bit_for_bit": 2,
    "test_evaluating_and_predicting_never_disturb_training": 2,
    "test_a_faulty_step_stops_the_run_and_loses_nothing": 2,
    "test_a_draw_decides_the_plant_and_its_controller_beats_any_constant_action": 2,
    "test_values_are_those_of_the_best_policy_not_the_exploring_one": 2,
    "test_a_run_stopped_in_mid_round_and_across_new_seeds_is_the_same_run": 2,
    "test_munchausen_values_are_its_fixed_point": 2,
    "test_a_signal_saves_then_raises": 2,
    "test_a_video_shows_the_episode_that_eval_plays": 2,
}
# Each takes from half a minute to several, so one is run. To make time for it, the tests above are
# thinned so many times more.
LONG = {
    "test_runs_on_ray_survive_a_lost_node_and_a_killed_driver": 4,
    "test_a_driver_whose_own_node_dies_ends_with_an_error_and_goes_on_later": 4,
    "test_a_killed_search_goes_on_and_its_winner_is_ready_to_train": 2,
    "test_a_crafted_state_with_valid_checksums_works_or_is_refused": 2,
    "test_an_example_with_its_own_optimizers_is_killed_and_resumes": 2,
}
# Whole runs take ten times as long on torch as compiled, and both run the same learner's code.
TRUE_VALUES_ON_TORCH = 8


def default_seed(folder):
    """The commit's hash, or outside a git checkout today's date."""
    command = ["git", "rev-parse", "HEAD"]
    try:
        return subprocess.check_output(command, cwd=folder, stderr=subprocess.PIPE, text=True)[:8]
    except (OSError, subprocess.CalledProcessError):
        return str(datetime.date.today())


def sample(items, seed):
    """Those that are run, and those that are left out, each in their order."""
    long, groups = random.Random(seed).choice(list(LONG)), collections.defaultdict(list)
    for item in items:
        if item.path.name == "test_true_values.py" and "torch" in item.name:
            groups[item.path.name, TRUE_VALUES_ON_TORCH].append(item)
        elif item.originalname in ONE_IN:
            groups[item.originalname, ONE_IN[item.originalname]].append(item)
    left_out = {item for item in items if item.originalname in LONG.keys() - {long}}
    for (name, one_in), cases in groups.items():
        count = math.ceil(len(cases) / (one_in * LONG[long]))
        left_out |= {*cases} - {*random.Random(f"{seed} {name}").sample(cases, count)}
    return [x for x in items if x not in left_out], [x for x in items if x in left_out]
